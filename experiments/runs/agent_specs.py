"""What an agent file declares in its `SPEC`, and what is assumed of a file that has none."""

import inspect
from typing import Any

import gymnasium

from tandemrl.agents.spec import AgentSpec, Sizes
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS


def spec_of(agent: AgentFile) -> AgentSpec | None:
    """The `SPEC` that describes the file's `train`, if there is one."""
    spec = getattr(agent.module, "SPEC", None)
    if not isinstance(spec, AgentSpec):
        return None
    # After `from tandemrl.agents.dqn import *`, a file with a `train` of its own still has DQN's SPEC.
    origin = inspect.getmodule(spec.build_policy)
    if getattr(origin, "SPEC", None) is spec and getattr(origin, "train", None) not in (None, agent.module.train):
        return None
    return spec


def sizes_of(agent: AgentFile, config: Any) -> Sizes:
    """The agent's memory needs. Without a `SPEC`, they are read from the options that have CleanRL's names."""
    if spec := spec_of(agent):
        return spec.sizes(config)
    return Sizes(
        rollout=config.num_envs * (getattr(config, "num_steps", None) or 1),
        batch=getattr(config, "batch_size", None) or Sizes.batch,
        replay=getattr(config, "buffer_size", None) or 0,
        warmup=getattr(config, "learning_starts", None) or 0,
    )


def agents_for(action_space: gymnasium.Space) -> list[str]:
    """The names of the built-in agents that take this kind of action space."""
    return [name for name in BUILTIN_AGENTS if isinstance(action_space, find_agent(name).module.SPEC.action_spaces)]
