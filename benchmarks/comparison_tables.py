"""The tables of the comparisons with peers, in docs/benchmarks.md."""

from collections.abc import Iterable

from cases import ON_A_GPU, TITLES
from pages import (
    NOT_MEASURED,
    NOTHING,
    machine_sentence,
    measured_table,
    number,
    numbers,
    paragraphs,
    table,
    versions_sentence,
    with_range,
)
from records import Entry, Records

CALLS = {
    "update": "CleanRL's DQN update",
    "graphs": "The same update",
    "collect": "`collect`, 256 envs",
    "rollout": "64 steps of 256 envs",
    "step": "`step`, one env",
    "priorities": "A prioritised draw of 256, and its write-back",
}


def ratio(entry: Entry, other: Entry, figure: str) -> float | None:
    """One side's median over another's, if both have that figure."""
    if figure not in entry.figures or figure not in other.figures:
        return None
    return entry.figures[figure]["median"] / other.figures[figure]["median"]


def training(records: Records, name: str) -> str:
    """A table of training runs. Each ratio is a side's time over that of the first, which is ours."""
    entries = records.find(name)
    rows = []
    for entry in entries:
        figures = entry.figures
        whole, running = (
            NOTHING if (x := ratio(entry, entries[0], key)) is None else f"{x:.2f}" for key in ("wall", "train")
        )
        seconds = [number(figures[key]["median"]) if key in figures else NOTHING for key in ("train", "compile")]
        work = [number(figures[key], 0) for key in ("steps", "updates", "peak_mb")]
        cells = [with_range(figures["wall"]), f"**{whole}**", seconds[0], running, seconds[1], *work]
        rows.append([entry.row["side"], *cells, numbers(figures["returns"], 0)])
    header = [
        "Side",
        "Whole, s",
        "Ratio",
        "Training, s",
        "Ratio",
        "Compile, s",
        "Steps",
        "Updates",
        "Peak MB",
        "Returns",
    ]
    used = [place for place in range(len(header)) if any(row[place] != NOTHING for row in rows)]
    return (
        table([header[place] for place in used], [[row[place] for place in used] for row in rows])
        if rows
        else NOT_MEASURED
    )


def env_steps(records: Records, *names: str) -> str:
    """Millions of steps a second, with a row for each env and a column for each library."""
    entries = [entry for name in names for entry in records.find(name)]
    sides = list(dict.fromkeys(entry.row["side"] for entry in entries))
    rows = []
    for env_id in dict.fromkeys(entry.row["env"] for entry in entries):
        ours, *peers = (entry for entry in entries if entry.row["env"] == env_id)
        cells = {peer.row["side"]: f"{_rate(peer)} (**{ratio(ours, peer, 'rate'):.1f}×**)" for peer in peers}
        rows.append(
            [env_id, _rate(ours), *(cells.get(side, NOTHING) for side in sides[1:]), number(ours.figures["compile"])]
        )
    return table(["Env", *sides, "Our compile, s"], rows) if rows else NOT_MEASURED


def _rate(entry: Entry) -> str:
    return f"{entry.figures['rate']['median']:.3g}"


def setting(records: Records, names: Iterable[str]) -> str:
    """The machine and the packages behind these tables."""
    entries = [entry for name in names for entry in records.find(name)]
    return f"{machine_sentence(entries)} {versions_sentence(entries)}" if entries else NOT_MEASURED


def calls(records: Records, name: str) -> str:
    """The time of single calls, each beside the first side of its work."""
    entries = [entry for work in CALLS for entry in records.find(name, work=work)]
    rows = []
    for entry in entries:
        figures = entry.figures
        times = figures["times"]
        share = f"{1 / times:.1%} of the time" if entry.row["work"] == "collect" else f"{times:.2f}× as fast"
        compiling = NOTHING if figures["compile"] is None else number(figures["compile"])
        cells = [entry.row["side"], with_range(figures["microseconds"], 0), NOTHING if times == 1 else share, compiling]
        rows.append((entry, [CALLS[entry.row["work"]], *cells]))
    return measured_table(["Work", "Side", "Time, µs", "Against the first side", "Compile, s"], rows)


def on_a_gpu(records: Records) -> str:
    """Each GPU table that has entries, under its title, or the statement that none has."""
    measured = [name for name in ON_A_GPU if records.find(name)]
    blocks = [calls(records, "gpu-calls")] if records.find("gpu-calls") else []
    for name in measured:
        blocks += [f"{TITLES[name]}:", (env_steps if name == "gpu-envs" else training)(records, name)]
    return paragraphs(*blocks, setting(records, measured) if measured else "") or NOT_MEASURED
