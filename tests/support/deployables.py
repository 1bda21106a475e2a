"""An env and an agent with everything that a deployed policy has to carry, and a process that lacks tandemrl."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import tandemrl

HIDING = """
import sys
sys.modules.update(dict.fromkeys(["tandemrl", "jax", "jaxlib", "gymnasium", "tensordict", "deployables", "mine"]))
"""

OWN_AGENT = """
from dataclasses import dataclass
import torch, tandemrl
from torch import nn

@dataclass(frozen=True, kw_only=True)
class Config:
    seed: int = 1
    total_timesteps: int = 1
    num_envs: int = 4
    fault: str = ""

class Policy(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.cell = nn.LSTMCell(4, 2)

    def initial_carry(self, num_envs):
        return torch.ones(num_envs, 2), torch.zeros(num_envs, 2)

    def forward(self, obs, carry):
        carry = self.cell(obs.view(len(obs), -1), carry)
        choice = torch.distributions.Categorical(logits=carry[0] * 50)
        if self.config.fault == "branches" and obs.sum() > 0:
            obs = -obs
        if self.config.fault == "scans":
            tandemrl.scan(lambda total, row: (total + row, row), obs[0], obs)
        action = choice.sample() if self.config.fault == "draws" else choice.probs.argmax(1)
        return {"action": action, "carry": carry, "extra": obs}

def train(config, envs, state=None):
    torch.manual_seed(config.seed)
    yield tandemrl.Progress(step=1, updates=0, metrics={}, policy=Policy(config), state_dict=dict)
"""


class Everything(tandemrl.Env):
    """Random observations of several kinds, far from 0, with a mask and a privileged state."""

    observation_space = spaces.Dict(
        sensors=spaces.Dict(far=spaces.Box(100.0, 110.0, (3,)), day=spaces.Discrete(5)),
        action_mask=spaces.MultiBinary(4),
        privileged_state=spaces.Box(0.0, 1.0, (2,)),
    )
    action_space = spaces.Discrete(4)
    max_episode_steps = 7

    def reset(self, key):
        far, day, mask = jax.random.split(key, 3)
        day = jax.random.randint(day, (), 0, 5)
        sensors = {"far": 100 + 10 * jax.random.uniform(far, (3,)), "day": day}
        mask = jax.random.bernoulli(mask, 0.5, (4,)).at[day % 4].set(True)
        return jnp.zeros(()), {"sensors": sensors, "action_mask": mask, "privileged_state": jnp.zeros(2)}

    def step(self, key, state, action):
        return tandemrl.Step(state, self.reset(key)[1], action / 4, False)


def observations(env, rows=33):
    """A batch of the env's first observations, without the privileged state."""
    obs, _ = tandemrl.make_vec(env, rows, device="cpu").reset(seed=5)
    return {key: part for key, part in obs.items() if key != "privileged_state"} if isinstance(obs, dict) else obs


def flat(obs):
    """`Everything`'s observations as the named arrays that the manual describes."""
    parts = {"action_mask": obs["action_mask"]} | {f"sensors.{key}": part for key, part in obs["sensors"].items()}
    return {name: np.array(part) for name, part in parts.items()}


def without_tandemrl(script):
    """Runs a script in a Python that can import neither tandemrl nor JAX nor the user's files."""
    done = subprocess.run([sys.executable, "-c", HIDING + script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
