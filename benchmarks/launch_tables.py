"""The tables in docs/benchmarks.md from the records that launches.py and xla_options.py write."""

from pages import measured_table, number, paragraphs, table, versions_sentence, with_range
from records import Records
from round_cases import WORKS


def launches(records: Records) -> str:
    """The launches of one round, ours beside rejax's."""
    entries = records.find("launches")
    rows = []
    for entry in entries:
        name, ours, theirs = entry.row["work"], entry.figures["tandemrl"], entry.figures["rejax"]
        rows.append([f"`{name}`", WORKS[name].description, f"{ours:,}", f"{theirs:,}", f"{ours / theirs:.2f}"])
    compiler = f"Compiled by XLA for CUDA. {versions_sentence(entries)}"
    return paragraphs(
        table(["Work", "One round", "Our launches", "rejax's launches", "Ours ÷ rejax's"], rows), compiler
    )


def options(records: Records) -> str:
    """The time of a round under other XLA options."""
    rows = []
    for entry in records.find("gpu-options"):
        figures = entry.figures
        cells = [with_range(figures["milliseconds"], 2), f"{figures['times']:.2f}×", number(figures["compile"])]
        rows.append((entry, [f"`{entry.row['work']}`", entry.row["variant"], *cells]))
    return measured_table(["Work", "Variant", "A round, ms", "As fast as the defaults", "Compile, s"], rows)
