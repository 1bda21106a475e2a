"""What an agent's file offers beside its loop: `build`, `build_policy` and `SPEC`."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import TWO, UNIT, Counter, Sampled
from training import AGENTS, REPLAY_AGENTS, actions_for, configured, finished, greedy, loop

from tandemrl import make_vec
from tandemrl._errors import ActionSpaceError
from tandemrl.agents.spec import EnvSpaces

VECTOR = spaces.Box(0, 1, (3,))
NESTED = spaces.Dict(grid=spaces.MultiDiscrete([3, 3]), position=VECTOR)
OFFSET = spaces.Discrete(5, start=-2)
MATRIX = spaces.Box(2, 6, (2, 2))


def short_run(agent):
    """Options for two rollouts, with updates after each."""
    return {"total_timesteps": 64} | ({"learning_starts": 16} if agent in REPLAY_AGENTS else {})


def random_observations(space):
    if isinstance(space, spaces.Dict):
        return {name: random_observations(part) for name, part in space.items()}
    space.seed(0)
    return torch.from_numpy(np.stack([space.sample() for _ in range(64)]))


@pytest.mark.parametrize("agent", AGENTS)
def test_build_takes_no_env_step_and_makes_no_update(agent):
    module, config = configured(agent, jit=True, **short_run(agent))
    envs = make_vec(Counter(1000, action_space=actions_for(agent)), config.num_envs, device="cpu")
    built = module.build(config, envs)

    steps_taken, *_ = envs.step(torch.from_numpy(envs.action_space.sample()))
    assert (steps_taken == 1).all()
    optimizers = [part for part in built.parts.values() if isinstance(part, torch.optim.Optimizer)]
    assert optimizers and not any(optimizer.state for optimizer in optimizers)
    assert len(built.parts.get("replay", ())) == 0
    torch.manual_seed(config.seed)
    untrained = module.build_policy(config, EnvSpaces(Counter.observation_space, actions_for(agent)))
    torch.testing.assert_close(built.policy.state_dict(), untrained.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("agent", "observation_space", "action_space"),
    [
        ("dqn", NESTED, OFFSET),
        ("pqn", TWO, OFFSET),
        ("ppo", VECTOR, OFFSET),
        ("ppo", NESTED, MATRIX),
        ("ddpg", TWO, MATRIX),
        ("td3", VECTOR, MATRIX),
        ("sac", NESTED, MATRIX),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
@pytest.mark.slow
def test_build_policy_takes_a_trained_policys_weights_and_acts_as_it_does(agent, observation_space, action_space):
    trained = finished(agent, Sampled(observation_space, action_space), **short_run(agent))
    module, config = configured(agent)
    rebuilt = module.SPEC.build_policy(config, EnvSpaces(observation_space, action_space))
    rebuilt.load_state_dict(trained.policy.state_dict())

    obs = random_observations(observation_space)
    assert trained.updates > 0 and type(rebuilt) is type(trained.policy)
    assert torch.equal(rebuilt(obs), trained.policy(obs))
    assert all(action_space.contains(action) for action in rebuilt(obs).detach().numpy())


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("action_space", [TWO, UNIT, spaces.MultiDiscrete([2, 2])], ids=str)
def test_an_agent_refuses_just_the_action_spaces_that_it_does_not_declare(agent, action_space):
    module, config = configured(agent)
    if isinstance(action_space, module.SPEC.action_spaces):
        policy = module.build_policy(config, EnvSpaces(VECTOR, action_space))
        assert greedy(policy, torch.zeros(5, 3)).shape == (5, *action_space.shape)
    else:
        with pytest.raises(ActionSpaceError, match=f"(?i){agent.replace('_t', 't')} needs"):
            module.build_policy(config, EnvSpaces(VECTOR, action_space))


@pytest.mark.parametrize("agent", AGENTS)
def test_the_declared_sizes_are_those_of_a_run(agent):
    options = {"total_timesteps": 96}
    if agent in REPLAY_AGENTS:
        options |= {"learning_starts": 64, "buffer_size": 80}
    reports = list(loop(agent, Counter(action_space=actions_for(agent)), **options))
    module, config = configured(agent, **options)
    sizes = module.SPEC.sizes(config)

    assert sizes.rollout == reports[1].step
    assert sizes.warmup == max(report.step for report in reports if report.updates == 0)
    replay = reports[-1].state_dict().get("replay")
    assert sizes.replay == (len(replay["transitions"]["reward"]) if replay else 0)
