"""Write every measured table and plot of docs/ from the records. This measures nothing."""

import argparse
from pathlib import Path

import cases
import comparison_tables as comparison
import guide_tables as guides
import launch_tables
import physics_tables as physics
import plots
import rung_diffs
from pages import NOT_MEASURED, fill, paragraphs
from records import Records
from venvs import ROOT


def regions(records: Records) -> dict[str, dict[str, str]]:
    """The text of each marked region, by page and by the region's name."""
    agents = dict.fromkeys(entry.row["agent"] for entry in records.find("scores"))
    trained = [name for name in cases.ON_A_CPU if name in cases.TITLES]
    return {
        "docs/benchmarks.md": {
            **{name: comparison.training(records, name) for name in trained},
            "envs": comparison.env_steps(records, "envs", "games"),
            "setting": comparison.setting(records, cases.ON_A_CPU),
            "calls": comparison.calls(records, "calls"),
            "physics": physics.speed(records, "physics-speed"),
            "launches": launch_tables.launches(records),
            "gpu": on_a_gpu(records),
        },
        "docs/minatar.md": {"scores": guides.minatar(records), "replay": guides.minatar_replay(records)},
        "docs/robots.md": {"scores": physics.scores(records)},
        "docs/multiplayer.md": {"scores": guides.multiplayer(records)},
        "docs/porting.md": {"speed": guides.porting(records), **rung_diffs.regions()},
        **{f"docs/algorithms/{agent}.md": {"scores": guides.scores(records, agent)} for agent in agents},
    }


def on_a_gpu(records: Records) -> str:
    """Whatever has been timed on a GPU."""
    texts = comparison.on_a_gpu(records), physics.speed(records, "gpu-physics-speed"), launch_tables.options(records)
    return paragraphs(*(text for text in texts if text != NOT_MEASURED)) or "Nothing has been timed on a GPU."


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
    """Draw the plots in `folder`."""
    plots.pairs(records, folder / "peers.png")
    physics.curves(records, folder / "physics.png")
    for entry in records.find("seeds", side=cases.OURS):
        plots.seeds(entry.runs[0]["curves"], folder / "population.png")
    if games := records.find("minatar-scores", agent="pqn"):
        plots.learning_curves(games, folder / "minatar-pqn.png")


def publish(records: Records, root: Path = ROOT) -> None:
    """Bring the pages and plots under `root` up to date with the records."""
    for path in write_pages(records, root):
        print(f"Wrote {path}")
    draw_plots(records, root / "docs" / "img")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    publish(Records())
