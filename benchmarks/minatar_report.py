"""The tables, curves and animations of docs/minatar.md."""

from pathlib import Path
from statistics import mean
from typing import NamedTuple

from minatar_runs import BREAKOUT, PARTS, folder, game
from pages import fill, image, table
from pool import Record, Run

Records = dict[Run, Record]


class Marks(NamedTuple):
    greedy: float
    """Our target."""
    dqn: float
    """Young and Tian's training returns, read from their plot."""
    actor_critic: float


MARKS = {
    "Asterix": Marks(20, 17, 20),
    "Breakout": Marks(30, 10, 17.5),
    "Freeway": Marks(55, 50, 47),
    "Seaquest": Marks(20, 20, 15),
    "SpaceInvaders": Marks(100, 44, 185),
}
DQN_BREAKOUT = 17
SWEPT_BREAKOUT = 8.9
"""What Young and Tian's sweep gives DQN at a step size of 2^-12, which is the recipe's."""
MINUTES = {"pqn": 5, "dqn": 10, "replication": 60}
NEAR = 0.2
"""How far from the published return, as a share of it, a replication may land."""


def seeds(values: list[float]) -> str:
    return f"**{mean(values):.1f}** ({', '.join(f'{value:.1f}' for value in values)})"


def minutes(runs: list[Record]) -> float:
    return max(run["seconds"] for run in runs) / 60


def verdict(part: str, runs: list[Record], scored: bool) -> str:
    missed = [name for name, met in (("score", scored), ("time", minutes(runs) <= MINUTES[part])) if not met]
    return f"**{' and '.join(missed)} missed**" if missed else "met"


def setting(runs: list[Record]) -> str:
    capped = sum(run["capped"] for run in runs)
    note = f" {capped} of the greedy episodes were cut off at 10,000 steps." if capped else ""
    return f"Each run had {'; '.join(sorted({run['machine'] for run in runs}))}.{note}"


def score_table(part: str, records: Records) -> str:
    rows = []
    for env_id in PARTS[part].env_ids:
        runs, marks = [records[run] for run in PARTS[part].runs(env_id)], MARKS[game(env_id)]
        greedy, exploring = ([run[key] for run in runs] for key in ("return", "exploring"))
        target = DQN_BREAKOUT if part == "dqn" else marks.greedy
        result = verdict(part, runs, mean(greedy) >= target and mean(exploring) > marks.dqn)
        published = f"{marks.dqn:g}", f"{marks.actor_critic:g}"
        work = f"{runs[0]['updates']:,}", f"{minutes(runs):.1f}"
        rows.append([game(env_id), seeds(greedy), f"{target:g}", seeds(exploring), *published, *work, result])
    header = ["Game", "Greedy", "Target", "ε = 0.1", "Published DQN", "Published actor-critic"]
    return table([*header, "Updates", "Minutes", "Result"], rows)


def replication_table(records: Records) -> str:
    runs, published = [records[run] for run in PARTS["replication"].runs()], MARKS[game(BREAKOUT)].dqn
    last = [mean(value for step, value in run["curve"] if step > 0.91 * run["steps"]) for run in runs]
    result = verdict("replication", runs, abs(mean(last) - published) <= NEAR * published)
    scores = seeds(last), f"{published:g}", f"{SWEPT_BREAKOUT:g}", seeds([run["return"] for run in runs])
    header = ["Training return, last tenth", "Published", "Published, at this step size", "Greedy"]
    return table(
        [*header, "Updates", "Minutes", "Result"],
        [[*scores, f"{runs[0]['updates']:,}", f"{minutes(runs):.1f}", result]],
    )


def plot(part: str, records: Records, path: Path) -> None:
    from matplotlib.figure import Figure

    env_ids = PARTS[part].env_ids
    figure = Figure(figsize=(max(2.4 * len(env_ids), 4.5), 2.6), layout="constrained")
    for axes, env_id in zip(figure.subplots(1, len(env_ids), squeeze=False)[0], env_ids, strict=True):
        for run in PARTS[part].runs(env_id):
            steps, returns = zip(*records[run]["curve"], strict=True)
            axes.plot([step / 1e6 for step in steps], returns, linewidth=1, label=f"seed {run.seed}")
        axes.axhline(MARKS[game(env_id)].dqn, color="0.3", linestyle="--", linewidth=1, label="published DQN")
        axes.set(title=game(env_id), xlabel="million frames", xlim=(0, None), ylim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("training return")
    figure.axes[0].legend(fontsize="x-small", loc="lower right")
    figure.savefig(path, dpi=100)


def shrink(run: Run, path: Path) -> None:
    """The run's own animation at half its size."""
    from PIL import Image, ImageSequence

    with Image.open(folder(run) / "policy.gif") as gif:
        frames = [(frame.convert("RGB").reduce(2), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    images, durations = zip(*frames, strict=True)
    images[0].save(path, save_all=True, append_images=images[1:], duration=durations, loop=0)


def write(part: str, records: Records, page: Path) -> None:
    """Fills the part's region of the page. Every run of the part must be in `records`."""
    runs = PARTS[part].runs()
    blocks = [
        replication_table(records) if part == "replication" else score_table(part, records),
        setting([records[run] for run in runs]),
        image(page, f"minatar-{part}.png", "Training return against frames", lambda path: plot(part, records, path)),
    ]
    print(blocks[0])
    fill(page, part, "\n\n".join(blocks))
    if part == "pqn":
        shown = [run for run in runs if run.seed == runs[0].seed]
        films = [
            image(page, f"{game(run.env_id).lower()}.gif", game(run.env_id), lambda path, run=run: shrink(run, path))
            for run in shown
        ]
        fill(page, "films", "\n".join(films))
