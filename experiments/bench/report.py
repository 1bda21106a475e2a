"""The ratios, tables and plot of `tandemrl bench`."""

from pathlib import Path
from typing import Any, TypedDict

SIDES = {"sync": "Gym sync", "async": "Gym async", "step": "Step API", "fused": "Fused", "scan": "JAX scan"}
COMPILED = ("step", "fused", "scan")
TARGET_POINT = ("CartPole-v1", 256)
TARGETS = (("fused", "sync", True, 25.0), ("fused", "scan", True, 0.9), ("step", "sync", False, 10.0))
POLICIES = {True: "120-84 policy", False: "no policy"}


class Point(TypedDict):
    """One side at one env count."""

    env_id: str
    num_envs: int
    side: str
    policy: bool
    steps: int  # of each env in one rollout
    rate: float  # env steps a second: the median of `rates`
    rates: list[float]
    compile_seconds: float  # how much longer the first rollout took


def ratios(points: list[Point]) -> list[dict[str, Any]]:
    """The ratios that have a target, if their env and env count were measured."""
    rate = {(p["side"], p["policy"]): p["rate"] for p in points if (p["env_id"], p["num_envs"]) == TARGET_POINT}
    return [
        {"side": a, "against": b, "policy": policy, "ratio": rate[a, policy] / rate[b, policy], "target": target}
        for a, b, policy, target in (TARGETS if rate else ())
    ]


def _panels(points: list[Point]) -> dict[str, list[Point]]:
    return {
        f"{env_id}, {words}": [p for p in points if (p["env_id"], p["policy"]) == (env_id, policy)]
        for env_id in dict.fromkeys(p["env_id"] for p in points)
        for policy, words in POLICIES.items()
    }


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    lines = [[cell.rjust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, [":".rjust(width, "-") for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(point: Point | None) -> str:
    if point is None:
        return "-"
    thousands = point["rate"] / 1e3
    rate = f"{thousands:,.0f}" if thousands >= 100 else f"{thousands:.1f}"
    return f"{rate} ({point['compile_seconds']:.1f} s)" if point["side"] in COMPILED else rate


def tables(results: dict[str, Any]) -> str:
    """Markdown that also reads well in a terminal."""
    setup = results["setup"]
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    parts = [
        "Thousands of env steps a second, with compile time in brackets.\n"
        f"{setup['device']}, {setup['cores']} cores; {versions}."
    ]
    for title, points in _panels(results["points"]).items():
        at = {(p["num_envs"], p["side"]): p for p in points}
        sides = [side for side in SIDES if any(p["side"] == side for p in points)]
        rows = [[f"{n:,}", *(_cell(at.get((n, side))) for side in sides)] for n in sorted({n for n, _ in at})]
        parts += [f"{title}:", _table([["Envs", *(SIDES[side] for side in sides)], *rows])]
    if results["ratios"]:
        rows = [
            [
                f"{SIDES[r['side']]} / {SIDES[r['against']]}, {POLICIES[r['policy']]}",
                f"{r['ratio']:.2f}×",
                f"{r['target']:g}×",
                "met" if r["ratio"] >= r["target"] else "missed",
            ]
            for r in results["ratios"]
        ]
        parts.append(_table([[f"{TARGET_POINT[0]}, {TARGET_POINT[1]} envs", "Ratio", "Target", "Result"], *rows]))
    return "\n\n".join(parts)


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = _panels(results["points"])
    figure = Figure(figsize=(10, 0.6 + 1.7 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels) // 2, 2, sharex=True, sharey="row", squeeze=False)
    for axes, (title, points) in zip(grid.flat, panels.items(), strict=True):
        for index, (side, name) in enumerate(SIDES.items()):
            if line := sorted((p["num_envs"], p["rate"]) for p in points if p["side"] == side):
                style = "--" if side == "scan" else "o-"
                axes.plot(*zip(*line, strict=True), style, color=f"C{index}", markersize=4, label=name)
        axes.set(title=title, xscale="log", yscale="log", xlabel="Envs", ylabel="Env steps a second")
        counts = sorted({p["num_envs"] for p in points})
        axes.set_xticks(counts, [f"{count:,}" for count in counts])
        axes.set_xticks([], minor=True)
        axes.grid(alpha=0.3)
        axes.label_outer()
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=len(SIDES), frameon=False)
    figure.savefig(path, dpi=110)
