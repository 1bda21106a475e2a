"""The tables in the guides: the agents' scores, MinAtar, porting, tuning and Brax."""

from typing import Any

from cases import SEEDS
from pages import measured_table, number, numbers, paragraphs, versions_sentence, with_range
from records import Entry, Records

MODES = {"eager": "plain PyTorch", "jit": "`--jit`"}
SCORE_DIGITS = {"return": 1, "% at the goal": 0, "reward a step": 3}

# Young and Tian's training returns on MinAtar, read by eye from their plots.
PUBLISHED_DQN = {"Asterix": 17, "Breakout": 10, "Freeway": 50, "Seaquest": 20, "SpaceInvaders": 44}
PUBLISHED_ACTOR_CRITIC = {"Asterix": 20, "Breakout": 17.5, "Freeway": 47, "Seaquest": 15, "SpaceInvaders": 185}
PUBLISHED_AT_RECIPES_STEP_SIZE = 8.9
"""What their sweep gives DQN on Breakout at a step size of 2^-12, which is the recipe's."""


def scores(records: Records, agent: str) -> str:
    """An agent's presets, on each held-out seed."""
    rows = []
    for entry in records.find("scores", agent=agent):
        row = entry.row
        figures = entry.figures
        digits = SCORE_DIGITS[row["measure"]]
        if row["measure"] == "return" and 0 < figures["median"] < 1:
            digits = 2
        cells = [
            row["env"] if row["measure"] == "return" else f"{row['env']}, {row['measure']}",
            MODES[row["mode"]],
            f"{figures['median']:.{digits}f}",
            numbers(figures["seeds"], digits),
            number(figures["steps"], 0),
            number(figures["updates"], 0),
        ]
        rows.append((entry, cells))
    return measured_table(["Env", "Mode", "Median", f"Seeds {SEEDS[0]} to {SEEDS[-1]}", "Steps", "Updates"], rows)


def mean_and_seeds(figure: dict[str, Any], digits: int = 1) -> str:
    """A mean in bold, followed by each seed's value."""
    return f"**{figure['mean']:.{digits}f}** ({numbers(figure['seeds'], digits)})"


def minatar(records: Records, part: str) -> str:
    """One part of the MinAtar runs, beside the published scores."""
    if part == "replication":
        header = ["Training return, last tenth", "Published", "Published, at this step size", "Greedy"]
    else:
        header = ["Greedy", "ε = 0.1", "Published DQN", "Published actor-critic"]
    rows = []
    for entry in records.find("minatar-scores", part=part):
        game = entry.row["game"]
        figures = entry.figures
        greedy = mean_and_seeds(figures["greedy"])
        published = f"{PUBLISHED_DQN[game]:g}"
        if part == "replication":
            cells = [mean_and_seeds(figures["training"]), published, f"{PUBLISHED_AT_RECIPES_STEP_SIZE:g}", greedy]
        else:
            cells = [greedy, mean_and_seeds(figures["exploring"]), published, f"{PUBLISHED_ACTOR_CRITIC[game]:g}"]
        rows.append((entry, [game, *cells, number(figures["updates"], 0), number(figures["minutes"])]))
    return paragraphs(measured_table(["Game", *header, "Updates", "Minutes"], rows), _cut_off(records, part))


def _cut_off(records: Records, part: str) -> str:
    """How many of the part's greedy episodes reached the evaluation's step limit."""
    for total in records.find("minatar-cut-off", part=part):
        if records.is_current(total):
            count = total.figures["episodes"]
            return f"{count} of the greedy episodes were cut off at 10,000 steps." if count else ""
    return "Greedy episodes are cut off at 10,000 steps."


def porting(records: Records) -> str:
    """CleanRL's scripts beside the rungs of the porting guide."""
    rows = []
    for entry in records.find("porting"):
        figures = entry.figures
        whole = [with_range(figures["whole"]), f"{figures['whole_speed']:.2f}×"]
        loop = [with_range(figures["loop"]), f"{figures['loop_speed']:.2f}×"]
        rows.append((entry, [entry.row["work"], entry.row["side"], *whole, *loop]))
    header = ["Script, envs × steps", "Side", "Whole process, s", "Times faster", "Loop, s", "Times faster"]
    return measured_table(header, rows)


def ported(records: Records) -> str:
    """CleanRL's DQN and SAC beside the last rung of each."""
    rows = []
    for entry in records.find("ported"):
        figures = entry.figures
        seconds = [with_range(figures["whole"]), with_range(figures.get("compile")), f"{figures['whole_speed']:.2f}×"]
        cells = [entry.row["work"], entry.row["side"], *seconds, str(len(entry.runs)), with_range(figures["return"], 0)]
        rows.append((entry, cells))
    header = ["Script, steps", "Side", "Whole process, s", "Of that compiling, s", "Times faster", "Runs", "Return"]
    return measured_table(header, rows)


def samplers(records: Records) -> str:
    """Each sampler's studies, and how often one beats a random search."""
    rows = []
    for entry in records.find("samplers"):
        scores = entry.figures["held_out"]
        random = records.one("samplers", sampler="random")
        pairs = [(ours, theirs) for ours in scores["seeds"] for theirs in random.figures["held_out"]["seeds"]]
        wins = "" if entry is random else f"{sum(ours > theirs for ours, theirs in pairs)} of {len(pairs)}"
        cells = [f"`{entry.row['sampler']}`", mean_and_seeds(scores, 0), wins]
        rows.append((entry, cells))
    header = ["Sampler", "Held-out return, and that of each study", "Pairs of studies in which it beats `random`"]
    return measured_table(header, rows)


def watching(records: Records) -> str:
    """What tracking and evaluating add to a run."""
    rows = []
    for entry in records.find("watching"):
        figures = entry.figures
        rows.append((entry, [entry.row["side"], with_range(figures["wall"]), f"{figures['times']['median'] - 1:+.0%}"]))
    return measured_table(["Run", "Seconds", "Added"], rows)


def searches(records: Records) -> str:
    """The default search beside random search."""
    rows = []
    for entry in records.find("searches"):
        figures = entry.figures
        cells = [
            entry.row["search"],
            f"{figures['trials']} ({figures['pruned']})",
            number(figures["million_steps"]),
            number(figures["search_score"], 3),
            mean_and_seeds(figures["held_out"], 3),
            number(figures["minutes"]),
        ]
        rows.append((entry, cells))
    header = ["Search", "Trials (pruned)", "Million steps", "Winner in the search", "Winner held out", "Minutes"]
    saved = default_search(records).figures["share_saved"]
    return paragraphs(measured_table(header, rows), f"Pruning saved {saved:.0%} of the first search's steps.")


def default_search(records: Records) -> Entry:
    """The study that used `tandemrl tune`'s default sampler and pruner."""
    return records.one("searches", search="TPE and Hyperband")


def workers(records: Records) -> str:
    """One worker beside two."""
    entry = records.one("workers")
    figures = entry.figures
    cells = [number(figures["one"], 0), number(figures["two"], 0), f"{figures['times']:.2f}×"]
    return measured_table(["One worker on one core, s", "Two workers on two, s", "Times faster"], [(entry, cells)])


def brax(records: Records) -> str:
    """Collecting from Brax, beside TorchRL."""
    entries = records.find("brax")
    rows = []
    for entry in entries:
        figures = entry.figures
        cells = [with_range(figures["rate"], 0), f"{figures['times']:.2f}×", number(figures["first_rollout"])]
        rows.append((entry, [entry.row["side"], *cells]))
    text = measured_table(["Side", "Steps a second", "Times faster", "First rollout with its compiling, s"], rows)
    return f"{text} {versions_sentence(entries)}"
