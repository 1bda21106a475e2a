"""What an agent file declares in its `SPEC`, and what is assumed of a file that has none."""

from typing import Any

import gymnasium

from tandemrl.agents.spec import AgentSpec, Sizes
from tandemrl.experiments.config.agent_files import AgentFile, find_agent
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS


def spec_of(agent: AgentFile) -> AgentSpec | None:
    """The file's `SPEC`. A variable that merely has that name does not count."""
    spec = getattr(agent.module, "SPEC", None)
    return spec if isinstance(spec, AgentSpec) else None


def sizes_of(agent: AgentFile, config: Any) -> Sizes:
    """The agent's memory needs. Without a `SPEC`, they are read from the options that have CleanRL's names."""
    if spec := spec_of(agent):
        return spec.sizes(config)
    return Sizes(
        rollout=config.num_envs * (getattr(config, "num_steps", None) or 1),
        batch=getattr(config, "batch_size", None) or 256,
        replay=getattr(config, "buffer_size", None) or 0,
        warmup=getattr(config, "learning_starts", None) or 0,
    )


def agents_for(action_space: gymnasium.Space) -> list[str]:
    """The names of the built-in agents that take this kind of action space."""
    return [name for name in BUILTIN_AGENTS if isinstance(action_space, find_agent(name).module.SPEC.action_spaces)]
