"""The tables of whole rounds and of populations, and the README's sentence on those."""

from guide_tables import mean_and_seeds
from pages import NOT_MEASURED, measured_table, number, with_range
from records import Records

JOBS = "`--jit --jobs 2`"
ONE_PROGRAM = "`--vmap 32`"
IN_TWO_WORKERS = "`--vmap 16 --jobs 2`"
REJAX = "rejax under `jax.vmap`"


def rounds(records: Records) -> str:
    """A training loop beside its updates alone."""
    rows = []
    for entry in records.find("rounds"):
        seconds = [with_range(entry.figures[name]) for name in ("loop", "updates")]
        cells = [*seconds, with_range(entry.figures["times"], 2), with_range(entry.figures["compile"])]
        rows.append((entry, [entry.row["work"], *cells]))
    return measured_table(["Work", "Loop, s", "Updates alone, s", "Times as long", "Compiling, s"], rows)


def seeds(records: Records) -> str:
    """Many seeds, by each side."""
    rows = []
    for entry in records.find("population-seeds"):
        figures = entry.figures
        times = [with_range(figures["wall"]), with_range(figures["compile"]), with_range(figures["times"], 2)]
        rest = [with_range(figures["return"], 0), number(figures["peak_mb"]["median"], 0)]
        rows.append((entry, [entry.row["side"], *times, *rest]))
    header = [
        "Side",
        "Whole process, s",
        "First seed's compiling, s",
        "Times faster",
        "Mean return",
        "Peak MB",
    ]
    return measured_table(header, rows)


def host(records: Records) -> str:
    """What a population costs the host."""
    rows = [
        (entry, [entry.row["work"], with_range(entry.figures["wall"]), with_range(entry.figures["times"], 2)])
        for entry in records.find("population-host")
    ]
    return measured_table(["Work", "Whole process, s", "Times as long"], rows)


def memory(records: Records) -> str:
    """What a population adds to the memory of one member's process."""
    rows = []
    for entry in records.find("population-memory"):
        sizes = [with_range(entry.figures[name], 0) for name in ("own", "added")]
        rows.append((entry, [entry.row["work"], *sizes, with_range(entry.figures["times"], 2)]))
    return measured_table(["Work", "Own tensors, MB", "Peak over one seed's, MB", "Times as much"], rows)


def studies(records: Records) -> str:
    """A study with and without `--vmap`."""
    rows = []
    for entry in records.find("population-studies"):
        figures = entry.figures
        cells = [
            with_range(figures["seconds"], 0),
            with_range(figures["times"], 2),
            with_range(figures["million_steps"]),
        ]
        rows.append((entry, [entry.row["side"], *cells, mean_and_seeds(figures["held_out"], 0)]))
    header = ["Side", "Whole process, s", "Times faster", "Million steps searched", "Held-out return, and each study's"]
    return measured_table(header, rows)


def headline(records: Records) -> str:
    """The README's figures."""
    walls = {entry.row["side"]: entry.figures["wall"]["median"] for entry in records.find("population-seeds")}
    study = records.find("population-studies", side=IN_TWO_WORKERS)
    if not walls or not study:
        return NOT_MEASURED
    return (
        f"On two CPU cores, these 32 seeds take {walls[ONE_PROGRAM]:.0f} s with {ONE_PROGRAM}, "
        f"{walls[JOBS]:.0f} s with {JOBS}, and {walls[REJAX]:.0f} s in {REJAX}.\n"
        f"A study of 64 trials is {study[0].figures['times']['median']:.1f} times as fast as with `--jobs 2` alone."
    )
