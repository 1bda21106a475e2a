"""Rollouts of a torch policy, fused into the envs' JAX program where that is possible."""

import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict

from tandemrl._errors import InputError, LoweringError, unknown
from tandemrl.bridge.envs.base import VectorEnv
from tandemrl.bridge.envs.jax_envs import JaxVectorEnv
from tandemrl.bridge.interop import clock
from tandemrl.bridge.interop.devices import restore_stream
from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.lowering.capture.repeats import is_unrolled
from tandemrl.bridge.lowering.checking.audit import StaleRecordingError
from tandemrl.bridge.lowering.running.function import is_enabled
from tandemrl.bridge.lowering.source import user_line, user_stacklevel
from tandemrl.bridge.rollout.fused import FusedRollouts
from tandemrl.bridge.rollout.policy import Memory, Policy
from tandemrl.bridge.rollout.stand_ins import with_stand_ins
from tandemrl.bridge.rollout.stepwise import StepwiseRollouts
from tandemrl.jaxenvs.keys import seed_data
from tandemrl.jaxenvs.parameters import integer
from tandemrl.jaxenvs.wrappers.players import IN_PLAY

_MODES = ("auto", "fused", "stepwise")


class Collector:
    """Plays a torch policy on a vector env, and returns the transitions a rollout at a time.

    Args:
        envs: From `make_vec`. They own the env state, so `envs.step` may come between collections.
        policy: `policy(obs, **kwargs)` is ordinary torch code. It returns actions, or a dict with "action" and extras
            to record. It runs without gradients, and on its weights as they are at each `collect`.
        steps: The rollout's length.
        seed: Resets the envs and seeds the policy's random numbers. With `None`, the envs carry on, and the policy's
            seed is drawn from torch's generator.
        mode: "fused" compiles the policy into the envs' program, "stepwise" calls it in torch at every step, and
            "auto" is fused if it can be. With `TANDEMRL_JIT=0` in the environment, every mode runs stepwise.
        carry: The initial value of the policy's memory: tensors with one row for each env. The policy takes it as the
            keyword `carry` and returns the next under "carry". An env's rows start again when its episode ends.
            If the policy requires `carry` and has a method `initial_carry(num_envs)`, that gives the default.
    """

    def __init__(
        self,
        envs: VectorEnv,
        policy: Callable[..., Any],
        steps: int = 64,
        *,
        seed: int | None = None,
        mode: str = "auto",
        carry: Any = None,
    ) -> None:
        if not isinstance(envs, VectorEnv):
            raise InputError(f"Collector takes envs from tandemrl.make_vec, not {type(envs).__name__}.")
        if mode not in _MODES:
            raise unknown("mode", mode, _MODES)
        self._envs = envs
        self._steps = integer("steps", steps, minimum=1)
        if carry is None and hasattr(policy, "initial_carry") and _requires_carry(policy):
            carry = policy.initial_carry(envs.num_envs)
        self._policy = Policy(policy, envs.actions, carry, envs.device, envs.marks)
        self._stepwise = StepwiseRollouts(envs, self._policy, self._steps)
        self.__wrapped__ = policy  # where the search for a jitted function's guards finds it
        if mode == "fused" and not isinstance(envs, JaxVectorEnv):
            raise InputError("Gymnasium's own envs run on the host, so they cannot be fused. Use mode='stepwise'.")
        self._lock = threading.RLock()
        self._may_fall_back = mode == "auto"
        self._mode_settled = mode != "auto"
        seed = None if seed is None else integer("seed", seed, minimum=0) + envs.hooks.seed_offset
        if seed is not None or not envs.started:
            envs.reset(seed=seed)
        self._generator = torch.Generator(envs.device)
        self._generator.manual_seed(int(torch.randint(2**32, ()) if seed is None else seed_data(seed)[0]))
        self._memory = Memory(self._policy.initial_carry, envs.episode_counts())
        self._fused = None
        if isinstance(envs, JaxVectorEnv) and mode != "stepwise":
            self._fused = FusedRollouts(envs, self._policy, self._steps, self._memory, self._generator)
        self._fuses = self._fused is not None

    @property
    def mode(self) -> str:
        """The mode in use: "fused" or "stepwise". A policy that needs keywords is judged at the first `collect`."""
        if not is_enabled():
            return "stepwise"
        if self._fused and not self._mode_settled and self._needs_no_keywords():
            self._mode_settled = True
            try:
                with self._lock, torch.no_grad():
                    self._fused.prepare({})
            except LoweringError as error:
                self._fall_back(error)
        return "fused" if self._fuses else "stepwise"

    def collect(self, **kwargs: Any) -> TensorDict:
        """The next rollout, with batch size `[steps, num_envs]`. Keyword values reach the policy as 0-d tensors.

        Inside a jitted function, it becomes a loop in that function's program.
        """
        with torch.set_grad_enabled(False):
            if nest := nesting.for_state():
                return self._batch(self._inside(nest)(self._policy.keywords(kwargs)))
            with self._lock, clock.section("collect"):
                keywords = self._policy.keywords(kwargs)
                if self._fused and self._fuses and is_enabled():
                    self._mode_settled = True
                    try:
                        return self._batch(self._fused.run(keywords))
                    except LoweringError as error:
                        self._fall_back(error)
                return self._batch(self._stepwise.run(self._memory, keywords, self._generator))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the envs' state, the carry and the policy's random stream."""
        return {
            "envs": self._envs.state_dict(),
            "carry": [tensor.clone() for tensor in self._memory.carry],
            "episodes": self._memory.episode_counts.clone(),
            "generator": self._generator.get_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continues from a `state_dict`, and puts the envs back to where they were."""
        if [t.shape for t in state["carry"]] != [t.shape for t in self._memory.carry]:
            raise InputError("This state was saved from a collector with another carry.")
        self._envs.load_state_dict(state["envs"])
        self._memory.carry = [tensor.to(self._envs.device, copy=True) for tensor in state["carry"]]
        self._memory.episode_counts = state["episodes"].to(self._envs.device, copy=True)
        restore_stream(self._generator, state["generator"])

    def __tandemrl_parts__(self) -> tuple[Any, ...]:
        """What the recording of a function that collects has of it."""
        return (self._fused,)

    def _inside(self, nest: nesting.Nest) -> FusedRollouts:
        reason = is_unrolled(nest)
        if self._fused is None or reason:
            reason = reason or "it runs step by step, on Gymnasium's own envs or by its mode"
            raise LoweringError(f"Cannot lower the rollout at {user_line()}: {reason}. Collect outside the function.")
        return self._fused

    def _batch(self, entries: dict[str, Any]) -> TensorDict:
        if IN_PLAY in self._envs.marks:
            entries = with_stand_ins(entries, self._envs.num_agents)
        return TensorDict(entries, batch_size=(self._steps, self._envs.num_envs), device=self._envs.device)

    def _needs_no_keywords(self) -> bool:
        try:
            signature = _signature(self._policy.function)
            signature.bind(None, **({"carry": None} if self._memory.carry else {}))
        except (TypeError, ValueError):
            return False
        return all(parameter.kind != parameter.VAR_KEYWORD for parameter in signature.parameters.values())

    def _fall_back(self, error: LoweringError) -> None:
        """In mode "auto", turns the error into a warning and a change to stepwise rollouts. Otherwise raises it."""
        if not self._may_fall_back or isinstance(error, StaleRecordingError):  # earlier rollouts were wrong
            raise error
        self._fuses = False
        message = f"Collecting step by step in torch, which is slower. {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=user_stacklevel())


def _signature(policy: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(getattr(policy, "forward", policy))


def _requires_carry(policy: Callable[..., Any]) -> bool:
    parameter = _signature(policy).parameters.get("carry")
    return parameter is not None and parameter.default is parameter.empty
