"""Brings what an earlier release stored to today's form. No other module of `experiments` knows of earlier forms."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS

Record = dict[str, Any]
"""A run's options, as its config.toml holds them."""

_RULES: Record = {"whole_rounds": False, "legacy_spaces": True, "shapes_only": True}
TURNED_OFF: Record = {
    "eval_env_id": "none",
    "self_play": False,
    "opponent": "none",
    "frame_stack": 1,
    "action_repeat": 1,
    "randomize": {},
    "eval_every": "none",
    "init_from": "none",
}
_AGENT_OPTIONS: Record = {
    "critic_hidden_sizes": "none",
    "critic_layer_norm": False,
    "normalize_obs": False,
    "random_warmup": True,
    "reward_scale": 1.0,
    "squash_actions": False,
}
"""The options that a stored record may lack, with the values under which its run repeats. A new option goes here."""


def upgraded(record: Record, agent_options: Collection[str] | None = None) -> Record:
    """The record, with every option that has been added since it was stored.

    Args:
        agent_options: Those of the agent that is to read it. By default that is the agent which it names. A run's copy
            of a user's agent has gained none.
    """
    if agent_options is None:
        agent_options = find_agent(record["agent"]).options if record.get("agent") in BUILTIN_AGENTS else ()
    added = _RULES | TURNED_OFF | {name: value for name, value in _AGENT_OPTIONS.items() if name in agent_options}
    return record | {name: value for name, value in added.items() if name not in record}


def upgraded_command(stored: Record, given: Record) -> Record:
    """A stored study's command, to compare with the given one. With --config, each lists all of a run's options."""
    if not stored.keys() >= {"exp_name", "torch_deterministic"}:
        return stored
    return {name: value for name, value in (TURNED_OFF | _AGENT_OPTIONS).items() if name in given} | stored


def has_own_option(agent_copy: bytes, name: str) -> bool:
    """Whether a stored agent file has an option whose name tandemrl has taken since. Its record has the agent's."""
    return re.search(rb"^[ \t]+%b[ \t]*:" % name.encode(), agent_copy, re.MULTILINE) is not None


def upgrade_population(folder: Path) -> None:
    """Finishes a killed swap of members by way of .N.new and .N.old, as a population on Ray Tune made them."""
    for old in list(folder.glob(".*.old")):
        member = folder / old.name.split(".")[1]
        if not member.exists():
            old.rename(member)
    for stale in [*folder.glob(".*.old"), *folder.glob(".*.new"), *folder.parent.glob(".tune-*")]:
        shutil.rmtree(stale)
