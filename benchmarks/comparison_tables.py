"""The tables of the comparison with peers: docs/benchmarks.md and docs/benchmarks-gpu.md."""

from collections.abc import Sequence

from cases import BASE, CARTPOLE, PLAIN, SOLVED, STEPPING
from pages import (
    NOT_MEASURED,
    NOTHING,
    Origins,
    measured_table,
    number,
    numbers,
    paragraphs,
    table,
    versions_sentence,
    with_range,
)
from records import Entry, Records

WORK = {
    "dqn": "DQN on CleanRL's work",
    "rejax": "rejax's settings on {env}, compiling left out",
    "sac": "SAC with a 256-256 network",
    "rltools": "RLtools' SAC settings, {timed}",
    "solved": "Launch to {solved} on {env}",
    "envs": "Env steps, {env}",
    "minatar": "Env steps, {env}",
    "gpu-rejax": "rejax's settings on {env}, compiling left out",
    "gpu-dqn": "DQN on CartPole, {timed}",
    "gpu-sac": "SAC on Pendulum, {timed}",
    "gpu-envs": "Env steps, {env}",
}
"""What a summary calls the work of each table that it covers."""
CPU_TABLES = [name for name in WORK if not name.startswith("gpu-")]
GPU_TABLES = [name for name in WORK if name.startswith("gpu-")]

TIMES = {"train": "Running, s", "compile": "Compile, s", "wall": "Whole process, s"}
WORK_HEADER = ["Envs × rollout", "Steps", "Updates", "Peak MB"]
THROUGHPUT_SIDES = {"sync": "Gym sync", "async": "Gym async", "step": "Step API", "fused": "Fused", "scan": "JAX scan"}
COMPILED_SIDES = ("step", "fused", "scan")
CALLS = {
    "update": "CleanRL's DQN update",
    "graphs": "The same update",
    "collect": "`collect`, 256 envs",
    "rollout": "64 steps of 256 envs",
    "step": "`step`, one env",
}
SMALL_RATE = 0.1
WORKED_BACK = "‡"
WORKED_BACK_NOTE = (
    f"{WORKED_BACK} This median was recorded with one digit, so it is worked back from its ratio in the summary."
)
OUTDATED = "†"
OUTDATED_NOTE = (
    f"{OUTDATED} One side has since been measured again without the other. The ratio is that of the earlier runs, "
    "which shared a machine, so it may not match the times on this page."
)


def summary_ratios(records: Records, tables: Sequence[str]) -> list[Entry]:
    """The ratios that a page's summary shows, table by table."""
    return [ratio for name in tables for ratio in records.find("ratios") if ratio.row["table"] == name]


def work_title(ratio: Entry) -> str:
    """What the two sides of a ratio did."""
    row = ratio.row
    timed = "whole process" if row["figure"] == "wall" else "running"
    title = WORK[row["table"]].format(env=row["env"], solved=SOLVED.get(row["env"]), timed=timed)
    return f"{title}, plain PyTorch" if row["side"] == PLAIN else title


def peer_title(ratio: Entry) -> str:
    """The other side of a ratio."""
    against = ratio.row["against"]
    return f"{ratio.figures['peer']}, {against}" if "peer" in ratio.figures else against


def times_cell(records: Records, ratio: Entry, digits: int = 2) -> str:
    """A ratio, marked if one of its sides has been measured since."""
    times = ratio.figures["times"]
    text = "no peer solved it" if times is None else f"{times:.{digits}f}×"
    return text if records.is_current(ratio) else f"{text} {OUTDATED}"


def outdated_note(records: Records, ratios: Sequence[Entry]) -> str:
    """What the mark of `times_cell` means, if any of these ratios has it."""
    return "" if all(map(records.is_current, ratios)) else OUTDATED_NOTE


def summary(records: Records, tables: Sequence[str]) -> str:
    """How many times faster we are than each peer."""
    ratios = summary_ratios(records, tables)
    rows = [(ratio, [work_title(ratio), peer_title(ratio), times_cell(records, ratio)]) for ratio in ratios]
    return paragraphs(measured_table(["Work", "Against", "Times faster"], rows), outdated_note(records, ratios))


def versions(records: Records, tables: Sequence[str]) -> str:
    """The packages behind these tables, and a warning if any run left work untimed."""
    entries = [entry for name in tables for entry in records.find(name)]
    sides: dict[str, list[str]] = {}  # Tables name different packages of one side, which share a line.
    for entry in entries:
        for line in entry.versions.split("; ") if entry.versions else []:
            packages = line.split(", ")
            sides.setdefault(packages[0], []).extend(packages)
    listed = sorted((", ".join(dict.fromkeys(packages)) for packages in sides.values()), key=str.lower)
    lingered = max((run.get("lingered", 0) for entry in entries for run in entry.runs), default=0)
    warning = f"Helper processes ran for up to {lingered:.1f} s after their command had exited and been timed."
    return paragraphs("\n".join(f"- {line}" for line in listed), warning if lingered > 0.5 else "")


def work_cells(entry: Entry) -> list[str]:
    """The cells under WORK_HEADER."""
    figures = entry.figures
    amounts = [number(figures[name], 0) for name in ("steps", "updates", "peak_mb")]
    return [f"{figures['num_envs']} × {figures['num_steps']}", *amounts]


def same_work(records: Records, name: str, times: Sequence[str]) -> str:
    """A table of sides that made the same steps and updates. `times` chooses its columns of seconds."""
    rows = []
    for entry in records.find(name):
        figures = entry.figures
        seconds = [with_range(figures.get(time)) for time in times]
        rest = [str(figures["runs"]), *work_cells(entry), with_range(figures["return"], 0)]
        rows.append((entry, [entry.row["env"], entry.row["side"], *seconds, *rest]))
    return measured_table(["Env", "Side", *(TIMES[time] for time in times), "Runs", *WORK_HEADER, "Return"], rows)


def solved(records: Records) -> str:
    """The time from launch to a solved policy."""
    rows = []
    for entry in records.find("solved"):
        figures = entry.figures
        seeds = f"{figures['solved']} of {figures['runs']}"
        if figures["skipped"]:
            seeds += f" ({figures['skipped']} skipped)"
        results = [with_range(figures["seconds"]), seeds, *work_cells(entry), numbers(figures["returns"], 0)]
        rows.append((entry, [entry.row["env"], entry.row["side"], *results]))
    return measured_table(["Env", "Side", "Seconds to solved", "Seeds solved", *WORK_HEADER, "Returns"], rows)


def rate_cell(records: Records, entry: Entry, digits: int) -> str:
    """A rate, with enough digits that dividing two cells gives about their ratio.

    If a small rate was recorded with too few, it is worked back from its ratio, which was recorded with more.
    """
    rate = entry.figures["rate"]
    if rate["median"] >= SMALL_RATE:
        return with_range(rate, digits)
    if not entry.summary_only:
        return with_range(rate, 4)
    env_id = entry.row["env"]
    for ratio in records.find("ratios", table=entry.table, env=env_id, against=entry.row["side"]):
        if records.is_current(ratio):
            ours = records.one(entry.table, env=env_id, side=STEPPING).figures["rate"]["median"]
            return f"{ours / ratio.figures['times']:.4f} {WORKED_BACK}"
    return with_range(rate, digits)


def env_steps(records: Records, name: str, digits: int) -> str:
    """Millions of steps a second, with a row for each env and a column for each library."""
    entries = records.find(name)
    origins = Origins(entries)
    sides = list(dict.fromkeys(entry.row["side"] for entry in entries))
    rows = []
    for env_id in dict.fromkeys(entry.row["env"] for entry in entries):
        by_side = {entry.row["side"]: entry for entry in records.find(name, env=env_id)}
        rates = {side: rate_cell(records, one, digits) + origins.mark(one) for side, one in by_side.items()}
        compiles = [
            number(by_side[side].figures["compile"], 2) if side in by_side else NOTHING for side in (STEPPING, "gymnax")
        ]
        rows.append([env_id, *(rates.get(side, NOTHING) for side in sides), " / ".join(compiles)])
    text = table(["Env", *sides, "Compile s, tandemrl / gymnax"], rows)
    return paragraphs(text, WORKED_BACK_NOTE if WORKED_BACK in text else "", origins.note())


def scaling(records: Records) -> str:
    """What ten times the work costs."""
    costs = {ratio.row["against"]: ratio for ratio in records.find("ratios", side=BASE)}
    rows = []
    for entry in records.find("scaling"):
        side = entry.row["side"]
        cost = times_cell(records, costs[side], 1) if side in costs else NOTHING
        rows.append((entry, [side, with_range(entry.figures["train"], 2), *work_cells(entry), cost]))
    text = measured_table(["Run", "Collect + learn, s", *WORK_HEADER, "Time, against the base"], rows)
    return paragraphs(text, outdated_note(records, list(costs.values())))


def throughput_cell(entry: Entry, side: str) -> str:
    """One side's thousands of steps a second, with its compile time if it compiles."""
    if side not in entry.figures:
        return NOTHING
    point = entry.figures[side]
    rate = number(point["rate"], 0 if point["rate"] >= 100 else 1)
    return f"{rate} ({point['compile']:.1f} s)" if side in COMPILED_SIDES else rate


def throughput(records: Records, name: str) -> str:
    """Steps a second by env count, in one table for each env and policy."""
    entries = records.find(name)
    origins = Origins(entries)
    blocks = [f"![Throughput by env count](img/{name}.png)"]
    blocks.append("The tables give thousands of env steps a second, with the compile time in brackets.")
    for env_id, policy in dict.fromkeys((entry.row["env"], entry.row["policy"]) for entry in entries):
        panel = sorted(records.find(name, env=env_id, policy=policy), key=lambda entry: int(entry.row["envs"]))
        sides = [side for side in THROUGHPUT_SIDES if any(side in entry.figures for entry in panel)]
        rows = [
            [f"{int(entry.row['envs']):,}{origins.mark(entry)}", *(throughput_cell(entry, side) for side in sides)]
            for entry in panel
        ]
        blocks += [f"{env_id}, {policy}:", table(["Envs", *(THROUGHPUT_SIDES[side] for side in sides)], rows)]
    return paragraphs(*blocks, origins.note())


def throughput_ratios(records: Records) -> str:
    """The throughput tables in one sentence. Each ratio is of two cells in one row, which were measured together."""

    def times(policy: str, side: str, against: str) -> float:
        figures = records.one("throughput", env=CARTPOLE, policy=policy, envs="256").figures
        return figures[side]["rate"] / figures[against]["rate"]

    return (
        f"With 256 CartPole envs and the policy, the fused collector runs at "
        f"{times('120-84 policy', 'fused', 'sync'):.0f} times the speed of Gymnasium's sync envs, and at "
        f"{times('120-84 policy', 'fused', 'scan'):.2f} times that of the scan written by hand. With no policy, the "
        f"step API runs at {times('no policy', 'step', 'sync'):.0f} times the speed of the sync envs."
    )


def calls(records: Records, name: str) -> str:
    """The time of single calls, each beside the first side of its work."""
    entries = [entry for work in CALLS for entry in records.find(name, work=work)]
    rows = []
    for entry in entries:
        figures = entry.figures
        times = figures["times"]
        ratio = f"{1 / times:.1%} of the time" if entry.row["work"] == "collect" else f"{times:.2f}× as fast"
        compiling = NOTHING if figures["compile"] is None else number(figures["compile"])
        cells = [entry.row["side"], with_range(figures["microseconds"], 0), NOTHING if times == 1 else ratio, compiling]
        rows.append((entry, [CALLS[entry.row["work"]], *cells]))
    return measured_table(["Work", "Side", "Time, µs", "Against the first side", "Compile, s"], rows)


def gpu_profile(records: Records) -> str:
    """The time of one update on a GPU."""
    entries = records.find("gpu-profile")
    rows = []
    for entry in entries:
        figures = entry.figures
        cells = [f"{figures['jit_ms']:g} ms", f"{figures['plain_ms']:g} ms", f"about {figures['compile']:g} s"]
        rows.append((entry, [entry.row["work"], *cells]))
    text = measured_table(["Update", "`--jit`", "Plain PyTorch", "Compiling"], rows)
    return f"{text} {versions_sentence(entries)}"


def gpu_comparison(records: Records) -> str:
    """A section for each GPU table that has entries, or the statement that none has."""
    sections = {
        "gpu-calls": "The cost of one call",
        "gpu-rejax": "rejax's own settings",
        "gpu-population": "256 seeds of PPO against one",
        "gpu-dqn": "DQN on CartPole, 20,000 steps of CleanRL's settings",
        "gpu-sac": "SAC on Pendulum, 1,024 steps with a 256-256 network",
        "gpu-pqn": "PQN on MinAtar Breakout, the whole preset",
        "gpu-envs": "Millions of env steps a second, with 4,096 envs",
        "gpu-throughput": "Throughput by env count",
    }
    measured = [name for name in sections if records.find(name)]
    if not measured:
        return NOT_MEASURED
    blocks = [summary(records, GPU_TABLES)] if summary_ratios(records, GPU_TABLES) else []
    for name in measured:
        blocks.append(f"### {sections[name]}")
        if name == "gpu-calls":
            blocks.append(calls(records, name))
        elif name == "gpu-envs":
            blocks.append(env_steps(records, name, digits=1))
        elif name == "gpu-throughput":
            blocks.append(throughput(records, name))
        else:
            blocks.append(same_work(records, name, list(TIMES)))
    return paragraphs(*blocks, "### Versions", versions(records, measured))
