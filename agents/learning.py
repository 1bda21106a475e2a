"""The parts of an agent's training loop: its round, schedules, batches, gradient steps, metrics and checkpoints."""

from tandemrl.agents.batches import (
    discounts,
    draw_batches,
    replace_where,
    shuffled_batches,
    shuffled_sequences,
    transitions,
)
from tandemrl.agents.progress import Metrics, as_floats, episode_metrics, episodes, round_metrics, twin_metrics
from tandemrl.agents.ranks import average_over_ranks
from tandemrl.agents.rounds import Round
from tandemrl.agents.saving import load_parts, save_parts
from tandemrl.agents.schedules import (
    due,
    epsilon_at,
    made_before,
    set_learning_rate,
    share_left,
    target_rates,
    updates_due,
    updates_in_a_round,
)
from tandemrl.agents.sums import discounted_sums
from tandemrl.agents.updates import Target, descend, learner, trainable, updater
from tandemrl.bridge.nested.count import Count

__all__ = [
    "Count",
    "Metrics",
    "Round",
    "Target",
    "as_floats",
    "average_over_ranks",
    "descend",
    "discounted_sums",
    "discounts",
    "draw_batches",
    "due",
    "episode_metrics",
    "episodes",
    "epsilon_at",
    "learner",
    "load_parts",
    "made_before",
    "replace_where",
    "round_metrics",
    "save_parts",
    "set_learning_rate",
    "share_left",
    "shuffled_batches",
    "shuffled_sequences",
    "target_rates",
    "trainable",
    "transitions",
    "twin_metrics",
    "updater",
    "updates_due",
    "updates_in_a_round",
]
