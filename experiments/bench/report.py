"""The ratios, tables and plot of `tandemrl bench`."""

from pathlib import Path
from typing import Any, TypedDict

from matplotlib.figure import Figure

SIDES = {"sync": "Gym sync", "async": "Gym async", "step": "Step API", "fused": "Fused", "scan": "JAX scan"}
"""The ways of stepping envs that are compared, and their labels."""
COMPILED = ("step", "fused", "scan")
POLICIES = {True: "120-84 policy", False: "no policy"}
RATIO_POINT = ("CartPole-v1", 256)
"""The env and env count at which sides are compared as ratios."""
# Each is a side, the side that it is divided by, and whether a policy acts.
_COMPARISONS = (("fused", "sync", True), ("fused", "scan", True), ("step", "sync", False))


class Point(TypedDict):
    """The speed of one side at one env count."""

    env_id: str
    num_envs: int
    side: str
    policy: bool
    steps: int  # of each env in one rollout
    rate: float  # env steps a second: the median of `rates`
    rates: list[float]
    compile_seconds: float  # how much longer the first rollout took


class Ratio(TypedDict):
    """How many times as fast `side` is as `against`."""

    side: str
    against: str
    policy: bool
    ratio: float


def ratios(points: list[Point]) -> list[Ratio]:
    """The ratios between sides at `RATIO_POINT`, or none if that was not measured."""
    rate = {(p["side"], p["policy"]): p["rate"] for p in points if (p["env_id"], p["num_envs"]) == RATIO_POINT}
    if not rate:
        return []
    return [
        Ratio(side=side, against=other, policy=policy, ratio=rate[side, policy] / rate[other, policy])
        for side, other, policy in _COMPARISONS
    ]


def tables(results: dict[str, Any]) -> str:
    """The contents of bench.json as Markdown tables, which also read well in a terminal."""
    setup = results["setup"]
    versions = ", ".join(f"{name} {version}" for name, version in setup["versions"].items())
    parts = [
        "Thousands of env steps a second, with compile time in brackets.\n"
        f"{setup['device']}, {setup['cores']} cores; {versions}."
    ]
    for title, points in _panels(results["points"]).items():
        parts += [f"{title}:", _rate_table(points)]
    if results["ratios"]:
        parts.append(_ratio_table(results["ratios"]))
    return "\n\n".join(parts)


def plot(results: dict[str, Any], path: Path) -> None:
    """Saves a picture of each side's speed against the env count, from the contents of bench.json."""
    panels = _panels(results["points"])
    figure = Figure(figsize=(10, 0.6 + 1.7 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels) // 2, 2, sharex=True, sharey="row", squeeze=False)
    for axes, (title, points) in zip(grid.flat, panels.items(), strict=True):
        for index, (side, name) in enumerate(SIDES.items()):
            line = sorted((p["num_envs"], p["rate"]) for p in points if p["side"] == side)
            if line:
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


def _panels(points: list[Point]) -> dict[str, list[Point]]:
    """The points of each env, with and without a policy, under a title."""
    return {
        f"{env_id}, {label}": [p for p in points if (p["env_id"], p["policy"]) == (env_id, policy)]
        for env_id in dict.fromkeys(p["env_id"] for p in points)
        for policy, label in POLICIES.items()
    }


def _rate_table(points: list[Point]) -> str:
    point_at = {(p["num_envs"], p["side"]): p for p in points}
    sides = [side for side in SIDES if any(p["side"] == side for p in points)]
    rows = [["Envs", *(SIDES[side] for side in sides)]]
    for count in sorted({p["num_envs"] for p in points}):
        rows.append([f"{count:,}", *(_cell(point_at.get((count, side))) for side in sides)])
    return _table(rows)


def _ratio_table(measured: list[Ratio]) -> str:
    env_id, num_envs = RATIO_POINT
    rows = [[f"{env_id}, {num_envs} envs", "Ratio"]]
    for ratio in measured:
        label = f"{SIDES[ratio['side']]} / {SIDES[ratio['against']]}, {POLICIES[ratio['policy']]}"
        rows.append([label, f"{ratio['ratio']:.2f}×"])
    return _table(rows)


def _table(rows: list[list[str]]) -> str:
    """A right-aligned Markdown table, whose first row is its header."""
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
