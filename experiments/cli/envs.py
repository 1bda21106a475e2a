"""`tandemrl envs`."""

from gymnasium import Space, spaces

from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.runs.console import columns
from tandemrl.jaxenvs import registry


def run(parser: Parser, arguments: list[str]) -> None:
    """List the environments, and the agents that fit each."""
    parser.read(arguments)

    from tandemrl.experiments.runs.agent_specs import agents_for

    rows = [["ID", "OBSERVATIONS", "ACTIONS", "STEP LIMIT", "AGENTS"]]
    for env_id in registry.env_ids():
        env = registry.make(env_id)
        limit = str(env.max_episode_steps or "none")
        agents = ", ".join(agents_for(env.action_space))
        rows.append([env_id, _brief(env.observation_space), _brief(env.action_space), limit, agents])
    print(columns(rows))


def _brief(space: Space) -> str:
    """A space in a few characters. One of arrays is shown without its bounds."""
    if isinstance(space, spaces.Box | spaces.MultiDiscrete | spaces.MultiBinary):
        return f"{type(space).__name__}{list(space.shape)} {space.dtype}"
    return str(space)
