"""The table in docs/jit.md, from the records that recurrence.py writes."""

from pages import measured_table, versions_sentence, with_range
from records import Records


def times(records: Records) -> str:
    """Recurrent updates under `jit`, beside eager torch."""
    entries = records.find("recurrence")
    rows = []
    for entry in entries:
        cells = [with_range(entry.figures[name]) for name in ("first", "later", "eager")]
        rows.append((entry, [entry.row["network"], entry.row["steps"], *cells]))
    text = measured_table(["Network", "Steps", "First call, s", "A later call, ms", "Eager torch, ms"], rows)
    return f"{text} {versions_sentence(entries)}"
