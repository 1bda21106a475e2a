"""Turn the records, complete or not, into the tables and plots of the benchmarks page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from cases import CARTPOLE, CLASSIC, MINATAR, PENDULUM, SOLVED
from journal import Record, Records
from pages import EMPTY, fill, image, published, published_rows, table

LABELS = {
    "dqn-jit": "tandemrl `--jit`",
    "dqn-jit-warm": "tandemrl `--jit`, warm cache",
    "dqn-eager": "tandemrl",
    "dqn-sb3-vectorised": "SB3, 10 envs",
    "cartpole-tandemrl-warm": "tandemrl `--jit`, warm cache",
    "pendulum-tandemrl-warm": "tandemrl `--jit`, warm cache",
    "scaling-base": "Base",
    "scaling-steps": "10× the steps",
    "scaling-envs": "10× the envs, the same steps for each",
}
LIBRARIES = {"tandemrl": "tandemrl `--jit`", "sb3": "SB3", "sbx": "SBX", "rejax": "rejax"}
STEPPERS = {
    "tandemrl": "tandemrl",
    "gymnax": "gymnax",
    "envpool": "EnvPool",
    "gymnasium": "Gymnasium NumPy",
    "minatar": "MinAtar in Python",
}
WORK_HEADER = ["Envs × rollout", "Steps", "Updates", "Peak MB"]
NOTHING = "–"
UNSOLVED = "no peer solved it"


@dataclass(frozen=True)
class Ratio:
    """How many times faster we are."""

    work: str
    against: str
    value: float
    target: float | None
    partial: bool

    @classmethod
    def read(cls, cells: list[str]) -> "Ratio":
        work, against, value, target, result = cells
        times = math.inf if value == UNSOLVED else float(value[:-1])
        return cls(work, against, times, None if target == NOTHING else float(target[:-1]), "missing" in result)

    @property
    def key(self) -> tuple[str, str]:
        """The same whichever peer is the fastest to a solved policy."""
        return self.work, "" if self.work.startswith("Launch") else self.against

    def cells(self) -> list[str]:
        value = f"{self.value:.2f}×" if math.isfinite(self.value) else UNSOLVED
        if self.target is None:
            return [self.work, self.against, value, NOTHING, NOTHING]
        return [self.work, self.against, value, f"{self.target:g}×", verdict(self.value >= self.target, self.partial)]


def verdict(met: bool, partial: bool) -> str:
    return ("met" if met else "**missed**") + (" (runs missing)" if partial else "")


def number(value: float, digits: int = 1) -> str:
    return f"{value:,.{digits}f}" if math.isfinite(value) else "never"


def spread(values: Sequence[float], digits: int = 1) -> str:
    if not values:
        return NOTHING
    low, middle, high = (number(pick(values), digits) for pick in (min, median, max))
    return middle if low == high else f"{middle} ({low} to {high})"


def label(records: Records, name: str) -> str:
    return LABELS.get(name) or LIBRARIES[records.cases[name].library]


def column(runs: list[Record], key: str) -> list[float]:
    return [run[key] for run in runs if key in run]


def missing(records: Records, row: str, *names: str) -> bool:
    return any(len(records.runs(name, row)) < records.cases[name].rows[row] for name in names)


def work(runs: list[Record]) -> list[str]:
    amounts = [number(median(column(runs, key)), 0) for key in ("steps", "updates", "peak_mb")]
    return [f"{runs[0]['num_envs']} × {runs[0]['num_steps']}", *amounts]


def measured(records: Records, row: str) -> dict[str, list[Record]]:
    """Each side of a row that has any runs: ours first, env by env."""
    cases = sorted((c for c in records.cases.values() if row in c.rows), key=lambda c: (c.env_id, not c.ours))
    return {case.name: runs for case in cases if (runs := records.runs(case.name, row))}


def same_work_table(records: Records, row: str, times: dict[str, str]) -> str:
    rows = [
        [
            records.cases[name].env_id,
            label(records, name),
            *(spread(column(runs, key)) for key in times),
            str(len(runs)),
            *work(runs),
            spread(column(runs, "return"), 0),
        ]
        for name, runs in measured(records, row).items()
    ]
    return table(["Env", "Side", *times.values(), "Runs", *WORK_HEADER, "Return"], rows)


def solve_time(records: Records, name: str) -> float:
    """The median of all seeds where the runs settle it, and otherwise of those that were run."""
    low, high = records.solve_bounds(name)
    return low if low == high else median(records.solve_times(name))


def solved_table(records: Records) -> str:
    rows = []
    for name, runs in measured(records, "solved").items():
        case, times = records.cases[name], records.solve_times(name)
        solved = f"{sum(map(math.isfinite, times))} of {len(times)}"
        if not case.ours and missing(records, "solved", name) and records.outrun(name):
            solved += "; the rest skipped, as it cannot be the fastest peer"
        returns = ", ".join(number(value, 0) for value in column(runs, "return"))
        rows.append([case.env_id, label(records, name), spread(times), solved, *work(runs), returns])
    return table(["Env", "Side", "Seconds to solved", "Seeds solved", *WORK_HEADER, "Returns"], rows)


def env_values(records: Records, name: str, env_id: str, key: str = "rate") -> list[float]:
    return [run["envs"][env_id][key] for run in records.runs(name) if env_id in run["envs"]]


def envs_table(records: Records, row: str, env_ids: Sequence[str], digits: int) -> str:
    sides, rows = list(measured(records, row)), []
    for env_id in env_ids if sides else ():
        rates = [spread([rate / 1e6 for rate in env_values(records, side, env_id)], digits) for side in sides]
        compiles = [env_values(records, f"{row}-{library}", env_id, "compile") for library in ("tandemrl", "gymnax")]
        rows.append([env_id, *rates, " / ".join(number(median(c), 2) if c else NOTHING for c in compiles)])
    names = [STEPPERS[records.cases[side].library] for side in sides]
    return table(["Env", *names, "Compile s, tandemrl / gymnax"], rows)


def scaling_table(records: Records) -> str:
    sides, rows = measured(records, "scaling"), []
    for name, runs in sides.items():
        judged = [NOTHING] * 3
        if name != "scaling-base" and "scaling-base" in sides:
            cost = median(column(runs, "train")) / median(column(sides["scaling-base"], "train"))
            judged = [f"{cost:.1f}×", "12×", verdict(cost <= 12, missing(records, "scaling", name, "scaling-base"))]
        rows.append([label(records, name), spread(column(runs, "train"), 2), *work(runs), *judged])
    return table(["Run", "Collect + learn, s", *WORK_HEADER, "Cost", "At most", "Result"], rows)


def ratios(records: Records) -> list[Ratio]:
    found = []

    def same_work(title: str, row: str, key: str, ours: str, peer: str, target: float | None) -> None:
        mine, theirs = (column(records.runs(name, row), key) for name in (ours, peer))
        if mine and theirs:
            value = median(theirs) / median(mine)
            found.append(Ratio(title, label(records, peer), value, target, missing(records, row, ours, peer)))

    for title, ours, target in (("`--jit`", "dqn-jit", 6), ("plain PyTorch", "dqn-eager", 2.5)):
        same_work(f"DQN CartPole, CleanRL's work, {title}", "dqn", "wall", ours, "dqn-sb3", target)
        same_work(f"DQN CartPole, CleanRL's work, {title}", "dqn", "wall", ours, "dqn-sb3-vectorised", None)
    for title, env in (("DQN CartPole", "cartpole"), ("SAC Pendulum", "pendulum")):
        same_work(f"{title}, rejax's settings, no compile", "rejax", "train", f"{env}-as-rejax", f"{env}-rejax", 1.5)
    for peer, target in (("pendulum-sb3", 3), ("pendulum-sbx", 2)):
        same_work("SAC Pendulum 256-256", "sac", "wall", "pendulum-as-zoo", peer, target)

    for env_id, ours in ((CARTPOLE, "cartpole-tandemrl"), (PENDULUM, "pendulum-tandemrl")):
        peers = records.solve_peers(env_id)
        times = {peer: solve_time(records, peer) for peer in peers if records.runs(peer)}
        if times and records.runs(ours):
            fastest, our_time = min(times, key=times.__getitem__), solve_time(records, ours)
            partial = missing(records, "solved", ours, *(peer for peer in peers if not records.outrun(peer)))
            value = times[fastest] / our_time if math.isfinite(our_time) else 0.0
            against = f"{label(records, fastest)}, the fastest peer" if math.isfinite(times[fastest]) else "all peers"
            found.append(Ratio(f"Launch to {SOLVED[env_id]} on {env_id}", against, value, 2, partial))

    stepping = [("envs", env_id, "gymnax", 3) for env_id in CLASSIC]
    for env_id in MINATAR:
        stepping += [("minatar", env_id, "gymnax", 3), ("minatar", env_id, "minatar", 2 if "Seaquest" in env_id else 5)]
    for row, env_id, peer, least in stepping:
        names = f"{row}-tandemrl", f"{row}-{peer}"
        mine, theirs = (env_values(records, name, env_id) for name in names)
        if mine and theirs:
            value = median(mine) / median(theirs)
            found.append(Ratio(f"Env steps, {env_id}", STEPPERS[peer], value, least, missing(records, row, *names)))
    return found


def plot(found: list[Ratio], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = [ratio for ratio in found if 0 < ratio.value < math.inf][::-1]
    figure = Figure(figsize=(10, 1.4 + 0.34 * len(shown)), layout="constrained")
    axes = figure.subplots()
    colours = ["0.6" if r.target is None else "tab:blue" if r.value >= r.target else "tab:orange" for r in shown]
    axes.barh(range(len(shown)), [ratio.value - 1 for ratio in shown], left=1, color=colours)
    axes.set_yticks(range(len(shown)), [f"{ratio.work} / {ratio.against}".replace("`", "") for ratio in shown])
    for y, ratio in enumerate(shown):
        end = max(ratio.value, ratio.target or 1, 1)
        axes.annotate(f"{ratio.value:.1f}×", (end, y), xytext=(5, 0), textcoords="offset points", va="center")
        if ratio.target:
            axes.vlines(ratio.target, y - 0.45, y + 0.45, color="black")
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(x=0.12)
    axes.set_xlabel("Times faster than the peer (black mark: target; orange: missed)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def summary(records: Records, page: Path) -> str:
    if not (found := ratios(records)):
        return EMPTY
    found = list({ratio.key: ratio for ratio in [*map(Ratio.read, published_rows(page, "summary")), *found]}.values())
    text = table(["Work", "Against", "Times faster", "Target", "Result"], [ratio.cells() for ratio in found])
    return f"{text}\n\n{image(page, 'peers.png', 'Speed relative to each peer', lambda path: plot(found, path))}"


def throughput(records: Records, page: Path, name: str = "throughput.png") -> str:
    from tandemrl.experiments.bench import report as bench_report

    if not (runs := records.runs("throughput")):
        return EMPTY
    results = runs[0]["bench"]
    picture = image(page, name, "Throughput by env count", lambda path: bench_report.plot(results, path))
    return f"{picture}\n\n{bench_report.tables(results)}"


def setup(records: Records, page: Path) -> str:
    runs = [run for name in records.cases for run in records.runs(name)]
    if not runs:
        return EMPTY
    machines, dates, versions = (sorted({run[key] for run in runs}) for key in ("machine", "date", "versions"))
    listed = [line for line in published(page, "setup") if line.startswith("- ")] + [f"- {v}" for v in versions]
    latest = {line.split()[1]: line for line in listed}
    lines = [f"Measured on {'; '.join(machines)} ({', '.join(dates)}).", "", *sorted(latest.values())]
    if (lingered := max(column(runs, "lingered"))) > 0.5:
        lines += ["", f"Helper processes ran for up to {lingered:.1f} s after their command had exited and been timed."]
    return "\n".join(lines)


def write(records: Records, page: Path) -> None:
    whole = {"wall": "Whole process, s"}
    regions = {
        "summary": summary(records, page),
        "setup": setup(records, page),
        "dqn": same_work_table(records, "dqn", whole),
        "rejax": same_work_table(records, "rejax", {"train": "Running, s", "compile": "Compile, s"}),
        "sac": same_work_table(records, "sac", whole),
        "solved": solved_table(records),
        "envs": envs_table(records, "envs", CLASSIC, 1),
        "minatar": envs_table(records, "minatar", MINATAR, 2),
        "scaling": scaling_table(records),
        "throughput": throughput(records, page),
    }
    for region, text in regions.items():
        fill(page, region, text)
