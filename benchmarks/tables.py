"""Write every measured table and plot of the README and docs/ from the records. This measures nothing."""

import argparse
from pathlib import Path

import comparison_tables as comparison
import guide_tables as guides
import headline
import launch_tables
import physics_tables as physics
import plots
import population_tables as populations
import recurrence_table
import rung_diffs
from pages import fill
from records import Records
from venvs import ROOT


def regions(records: Records) -> dict[str, dict[str, str]]:
    """The text of each marked region, by page and by the region's name."""
    agents = dict.fromkeys(entry.row["agent"] for entry in records.find("scores"))
    return {
        "README.md": {
            "speed": headline.speed(records),
            "stepping": headline.stepping(records),
            "highlights": headline.highlights(records),
            "populations": populations.headline(records),
        },
        "docs/benchmarks.md": {
            "summary": comparison.summary(records, comparison.CPU_TABLES),
            "versions": comparison.versions(records, [*comparison.CPU_TABLES, "scaling", "throughput", "calls"]),
            "dqn": comparison.same_work(records, "dqn", ["wall"]),
            "rejax": comparison.same_work(records, "rejax", ["train", "compile"]),
            "sac": comparison.same_work(records, "sac", ["wall"]),
            "rltools": comparison.same_work(records, "rltools", ["train", "compile", "wall"]),
            "solved": comparison.solved(records),
            "envs": comparison.env_steps(records, "envs", digits=1),
            "minatar": comparison.env_steps(records, "minatar", digits=2),
            "scaling": comparison.scaling(records),
            "calls": comparison.calls(records, "calls"),
            "throughput-ratios": comparison.throughput_ratios(records),
            "throughput": comparison.throughput(records, "throughput"),
        },
        "docs/benchmarks-gpu.md": {
            "launches": launch_tables.launches(records),
            "options": launch_tables.options(records),
            "profile": comparison.gpu_profile(records),
            "comparison": comparison.gpu_comparison(records),
        },
        "docs/jit.md": {"rounds": populations.rounds(records), "recurrence": recurrence_table.times(records)},
        "docs/populations.md": {
            name: getattr(populations, name)(records) for name in ("seeds", "host", "memory", "studies")
        },
        "docs/minatar.md": {part: guides.minatar(records, part) for part in ("pqn", "dqn", "replication")},
        "docs/robots.md": {
            "scores": physics.scores(records),
            "speed": physics.speed(records, "physics-speed"),
            "gpu-speed": physics.speed(records, "gpu-physics-speed"),
        },
        "docs/porting.md": {"speed": guides.porting(records), "ported": guides.ported(records), **rung_diffs.regions()},
        "docs/tracking.md": {"watching": guides.watching(records)},
        "docs/tuning.md": {
            "samplers": guides.samplers(records),
            "searches": guides.searches(records),
            "workers": guides.workers(records),
        },
        "docs/other-environments.md": {"speed": guides.brax(records)},
        **{f"docs/algorithms/{agent}.md": {"scores": guides.scores(records, agent)} for agent in agents},
    }


def write_pages(records: Records, root: Path = ROOT) -> list[Path]:
    """Fill the regions of the pages under `root`, and return the pages that changed."""
    changed = []
    for name, texts in regions(records).items():
        path = root / name
        before = path.read_text(encoding="utf-8")
        page = before
        for region, text in texts.items():
            page = fill(page, region, text)
        if page != before:
            path.write_text(page, encoding="utf-8")
            changed.append(path)
    return changed


def draw_plots(records: Records, folder: Path) -> None:
    """Draw the plots in `folder`. Learning curves stay as they are if any of their entries holds only a summary."""
    plots.ratios(records, comparison.summary_ratios(records, comparison.CPU_TABLES), folder / "peers.png")
    physics.curves(records, folder / "physics.png")
    for name in ("throughput", "gpu-throughput"):
        if entries := records.find(name):
            plots.throughput(entries, folder / f"{name}.png")
    for entry in records.find("population-seeds", side=populations.ONE_PROGRAM):
        plots.seeds(entry.runs[0]["curves"], folder / "population.png")
    for part in dict.fromkeys(entry.row["part"] for entry in records.find("minatar-scores")):
        entries = records.find("minatar-scores", part=part)
        if not any(entry.summary_only for entry in entries):
            plots.learning_curves(entries, folder / f"minatar-{part}.png")


def publish(records: Records, root: Path = ROOT) -> None:
    """Bring the pages and plots under `root` up to date with the records."""
    for path in write_pages(records, root):
        print(f"Wrote {path}")
    draw_plots(records, root / "docs" / "img")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    publish(Records())
