import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from tandemrl import Env, Step, check_env, make_vec


class Walk(Env):
    observation_space = spaces.Box(-5, 5, (1,))
    action_space = spaces.Discrete(2)
    max_episode_steps = 5

    def __init__(self, **replaced):
        self.calls = 0
        vars(self).update(replaced)

    def reset(self, key):
        return {"x": jnp.zeros(1)}, jnp.zeros(1)

    def step(self, key, state, action):
        x = state["x"] + 2 * action - 1
        return Step({"x": x}, x, x[0], False)


def stepping(**fields):
    """A Walk whose step has some fields replaced by functions of the position."""

    def step(key, state, action):
        good = Walk().step(key, state, action)
        return Step(**{**vars(good), **{name: field(good.obs) for name, field in fields.items()}})

    return Walk(step=step)


class Counting(Walk):
    def step(self, key, state, action):
        self.calls += 1
        return super().step(key, state, action)


class Remembering(Walk):
    def reset(self, key):
        self.goal = jax.random.uniform(key)
        return super().reset(key)


class Overwriting(Walk):
    def step(self, key, state, action):
        state["x"] = state["x"] + 1
        return Step(state, state["x"], 0.0, False)


BROKEN = [
    (lambda: Walk, r"call check_env\(Walk\(\)\)"),
    (lambda: "CartPole-v1", "not a tandemrl.Env"),
    (lambda: Walk(action_space=2), "Set Walk.action_space"),
    (lambda: Walk(observation_space=spaces.Text(3)), "not supported. Use Box"),
    (lambda: Walk(observation_space=spaces.Dict(x=spaces.Discrete(2))), r"not a dict, but its space has the keys \['x"),
    (lambda: Walk(observation_space=spaces.Box(-5, 5, (1,), np.int32)), "fractions would be lost"),
    (lambda: Walk(observation_space=spaces.Box(-2, 2, (1,))), r"obs\[0\] from Walk.step is -?3.0, outside"),
    (lambda: Walk(observation_space=spaces.Box(1, 5, (1,))), r"from Walk.reset is 0.0, outside"),
    (lambda: Walk(max_episode_steps=0), "max_episode_steps must be"),
    (lambda: Walk(reset=lambda key: jnp.zeros(1)), r"must return the pair \(state, obs\)"),
    (lambda: Walk(reset=lambda key: ({"x": np.random.rand(1)}, jnp.zeros(1))), "reset gave two results"),
    (lambda: Walk(step=lambda key, state, action: (state, state["x"], 0, False)), "must return tandemrl.Step"),
    (lambda: Walk(render=lambda state: np.zeros((8, 8))), "render must return a NumPy uint8 array"),
    (lambda: stepping(obs=lambda x: x[0]), r"from Walk.step has shape \(\), but should have shape \(1,\)"),
    (lambda: stepping(obs=lambda x: jnp.sqrt(x)), "holds NaN"),
    (lambda: stepping(obs=lambda x: np.clip(np.asarray(x), -1, 1)), "Use jax.numpy in place of NumPy"),
    (lambda: stepping(state=lambda x: (x,)), "states of the same structure"),
    (lambda: stepping(state=lambda x: {"x": x[0]}), r"state\['x'\] is float32 of shape \(1,\) after Walk.reset"),
    (lambda: stepping(reward=lambda x: x), r"`reward` from Walk.step has shape \(1,\)"),
    (lambda: stepping(reward=lambda x: 1 / x[0]), "NaN or infinite reward"),
    (lambda: stepping(reward=lambda x: np.random.rand()), "step gave two results"),
    (lambda: stepping(reward=lambda x: 1.0 if x[0] > 0 else 0.0), "use jnp.where"),
    (lambda: stepping(reward=lambda x: jax.pure_callback(np.sum, jnp.float32(0), x)), "under jax.vmap"),
    (lambda: stepping(terminated=lambda x: x > 3), r"`terminated` from Walk.step has shape \(1,\)"),
    (lambda: stepping(terminated=lambda x: x[0]), "must be a bool"),
    (lambda: stepping(info=lambda x: None), "info from Walk.step must be a dict"),
    (Counting, "changes self.calls"),
    (Remembering, "changes self.goal"),
    (Overwriting, "changed the state that it was given"),
]


@pytest.mark.parametrize(("build", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_env_is_told_what_to_fix(build, message):
    with pytest.raises(ValueError, match=message):
        check_env(build())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Walk(action_space=spaces.Dict(a=spaces.Discrete(2))), "Dict action spaces are not supported"),
        (lambda: Walk(action_space=spaces.Box(0, 1, (0,))), "is empty"),
        (lambda: Walk(action_space=spaces.Discrete(2**33)), "do not fit in int32"),
        (lambda: Walk(action_space=spaces.Box(-np.inf, np.inf, (), np.int64)), "do not fit in int32"),
        (lambda: Walk(max_episode_steps=2.5), "max_episode_steps must be"),
        (lambda: stepping(info=lambda x: {"key": jax.random.key(0)}), r"info\['key'\] from Walk.step is key"),
        (lambda: stepping(info=lambda x: {"note": "hello"}), r"info\['note'\] from Walk.step is text"),
        (lambda: stepping(info=lambda x: {"tiny": x.astype(jnp.int4)}), "is int4"),
    ],
)
def test_the_checker_and_make_vec_refuse_alike(build, message):
    for use in (check_env, make_vec):
        with pytest.raises(ValueError, match=message):
            use(build())


class Fenced(Env):
    """A walk from 0 to 2, which only its mask keeps within bounds."""

    action_space = spaces.Discrete(2)

    def __init__(self, mask=lambda x: jnp.array([x > 0, x < 2]), size=2):
        self.mask = mask
        self.observation_space = spaces.Dict(x=spaces.Discrete(3), action_mask=spaces.MultiBinary(size))

    def reset(self, key):
        return 0, {"x": 0, "action_mask": self.mask(0)}

    def step(self, key, state, action):
        x = state + 2 * action - 1
        return Step(x, {"x": x, "action_mask": self.mask(x)}, 0.0, False)


def test_the_checker_keeps_to_a_mask_and_checks_it():
    check_env(Fenced())
    with pytest.raises(ValueError, match="leaves no legal action"):
        check_env(Fenced(lambda x: jnp.array([False, x < 2])))
    with pytest.raises(ValueError, match=r"one entry for each choice: an array of shape \(2,\)"):
        check_env(Fenced(lambda x: jnp.ones(3, bool), size=3))


@pytest.mark.parametrize(("high", "message"), [(0, "added to the logits"), (np.inf, "holds -1e.09")])
def test_a_mask_for_adding_to_the_logits_is_refused(high, message):
    env = Fenced(lambda x: jnp.where(jnp.array([x > 0, x < 2]), 0.0, -1e9))
    env.observation_space["action_mask"] = spaces.Box(-np.inf, high, (2,))
    with pytest.raises(ValueError, match=message):
        check_env(env)


def test_a_mask_of_one_array_for_each_part_is_named():
    with pytest.raises(ValueError, match=r"'action_mask'\].* is 2 arrays of unlike shapes"):
        check_env(Fenced(lambda x: (jnp.ones(1), jnp.ones(2)), size=3))


def test_a_mask_that_agents_would_not_honour_is_pointed_out():
    class Standing(Env):
        def __init__(self, key, action_space):
            self.obs = {key: jnp.ones(2, bool)}
            self.observation_space = spaces.Dict({key: spaces.MultiBinary(2)})
            self.action_space = action_space

        def reset(self, key):
            return 0, self.obs

        def step(self, key, state, action):
            return Step(state, self.obs, 0.0, False)

    with pytest.raises(ValueError, match='"action_masks" looks like an action mask'):
        check_env(Standing("action_masks", spaces.Discrete(2)))
    with pytest.warns(UserWarning, match="No built-in agent takes"):
        check_env(Standing("action_mask", spaces.Box(-1, 1, (2,))))


def test_a_sound_env_needs_no_render():
    check_env(Walk())


def test_dict_spaces_and_a_key_in_the_state_pass():
    class Noisy(Env):
        observation_space = spaces.Dict(coin=spaces.Discrete(2, start=1), seen=spaces.Box(0, 1, (2,), bool))
        action_space = spaces.Box(-1, 1, (2,))

        def reset(self, key):
            return key, {"coin": 1, "seen": jnp.zeros(2, bool)}

        def step(self, key, state, action):
            return Step(key, {"coin": 1 + jax.random.bernoulli(state), "seen": action > 0}, 1, False)

    check_env(Noisy())
