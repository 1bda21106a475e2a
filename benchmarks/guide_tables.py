"""The tables in the guides: the agents' scores, MinAtar, teams and games, and porting."""

from typing import Any

from cases import SEEDS
from comparison_tables import ratio
from pages import measured_table, number, numbers, table, with_range
from records import Records

SCORE_DIGITS = {"return": 1, "% at the goal": 0, "reward a step": 3}

# Young and Tian's training returns on MinAtar, read by eye from their plots.
PUBLISHED_DQN = {"Asterix": 17, "Breakout": 10, "Freeway": 50, "Seaquest": 20, "SpaceInvaders": 44}
PUBLISHED_ACTOR_CRITIC = {"Asterix": 20, "Breakout": 17.5, "Freeway": 47, "Seaquest": 15, "SpaceInvaders": 185}
PUBLISHED_RAINBOW = {"Breakout": 11, "SpaceInvaders": 92}  # Obando-Ceron and Castro's


def scores(records: Records, agent: str) -> str:
    """An agent's presets, on each held-out seed."""
    rows = []
    for entry in records.find("scores", agent=agent):
        row, figures = entry.row, entry.figures
        digits = 2 if row["measure"] == "return" and 0 < figures["median"] < 1 else SCORE_DIGITS[row["measure"]]
        env = row["env"] if row["measure"] == "return" else f"{row['env']}, {row['measure']}"
        rows.append(
            [env, f"{figures['median']:.{digits}f}", numbers(figures["seeds"], digits), number(figures["steps"], 0)]
        )
    return table(["Env", "Median", f"Seeds from {SEEDS[0]}", "Steps"], rows)


def _mean_and_seeds(figure: dict[str, Any]) -> str:
    return f"**{figure['mean']:.1f}** ({numbers(figure['seeds'], 0)})"


def minatar(records: Records) -> str:
    """PQN on each game, beside the published scores."""
    rows = []
    for entry in records.find("minatar-scores", agent="pqn"):
        game, figures = entry.row["game"], entry.figures
        ours = [_mean_and_seeds(figures[name]) for name in ("greedy", "exploring")]
        published = [f"{scores[game]:g}" for scores in (PUBLISHED_DQN, PUBLISHED_ACTOR_CRITIC)]
        rows.append((entry, [game, *ours, *published, number(figures["minutes"])]))
    return measured_table(["Game", "Greedy", "ε = 0.1", "Published DQN", "Published actor-critic", "Minutes"], rows)


def minatar_replay(records: Records) -> str:
    """Rainbow and DQN on two games, beside the published Rainbow."""
    rows = []
    for game, published in PUBLISHED_RAINBOW.items():
        entries = [
            entry for agent in ("rainbow", "dqn") for entry in records.find("minatar-scores", agent=agent, game=game)
        ]
        for entry in entries:
            cells = [_mean_and_seeds(entry.figures["greedy"]), str(published), number(entry.figures["minutes"])]
            rows.append((entry, [game, f"`{entry.row['agent']}`", *cells]))
    return measured_table(["Game", "Agent", "Greedy", "Published Rainbow", "Minutes"], rows)


def multiplayer(records: Records) -> str:
    """The presets for teams and games, on each held-out seed."""
    rows = []
    for entry in records.find("multiplayer-scores"):
        row, figures = entry.row, entry.figures
        work = [number(figures["steps"], 0), number(figures["minutes"])]
        rows.append((entry, [f"`{row['env']}`", f"`{row['agent']}`", row["measure"], numbers(figures["seeds"]), *work]))
    return measured_table(["Env", "Agent", "Measure", f"Seeds from {SEEDS[0]}", "Steps", "Minutes"], rows)


def porting(records: Records) -> str:
    """CleanRL's PPO beside the rungs of the porting guide."""
    entries = records.find("porting")
    rows = []
    for entry in entries:
        cells = [[with_range(entry.figures[key]), f"{ratio(entries[0], entry, key):.2f}×"] for key in ("wall", "loop")]
        rows.append((entry, [entry.row["side"], *cells[0], *cells[1]]))
    return measured_table(["Side", "Whole process, s", "Times faster", "Loop, s", "Times faster"], rows)
