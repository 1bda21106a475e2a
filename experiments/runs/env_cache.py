"""Envs and evaluators that several runs of one process share."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch

from tandemrl._errors import InputError
from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.evaluation.evaluator import Evaluator
from tandemrl.experiments.runs.agent_specs import spec_of
from tandemrl.experiments.runs.envs import build_env, check_fit
from tandemrl.experiments.runs.loading import open_opponent
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env
from tandemrl.jaxenvs.wrappers.players import has_turns

_MOST_KEPT = 32

Value = TypeVar("Value")


class EnvCache:
    """Makes each env and evaluator once, so that the runs which use it share their compiled programs."""

    def __init__(self) -> None:
        self._holder: Callable[[str], list[Any]] = lru_cache(_MOST_KEPT)(lambda key: [])
        """Gives each key a list, which is empty until the key's value has been built."""

    def for_training(self, settings: Settings) -> Env:
        """The env that the run trains on. Its spaces must fit those of the env that the run is scored on."""
        options = settings.run
        env = self._env(options.training_env)
        if has_turns(env):
            _check_self_play(settings)
        check_fit(options.training_env, env, options.evaluation_env, self._env(options.evaluation_env))
        return env

    def evaluator(self, settings: Settings, device: torch.device) -> Evaluator:
        """The evaluator that scores the run."""
        options = settings.run
        env = self._env(options.evaluation_env)
        most_open = settings.num_envs if isinstance(env, HostEnv) else None
        key = options.evaluation_env, options.eval_episodes, device, most_open, options.opponent

        def build() -> Evaluator:
            opponent = open_opponent(settings, env, device)
            return Evaluator(env, options.eval_episodes, device, most_open=most_open, opponent=opponent)

        return self._once(key, build)

    def check_scoring_beside_training(self, settings: Settings, device: torch.device) -> None:
        """Raises unless the evaluator can open a Gymnasium env beside the run's. A simulator may allow only a few."""
        evaluator = self.evaluator(settings, device)

        def tried() -> Evaluator:
            try:
                evaluator.try_out()
            except Exception as error:
                raise InputError(
                    f"Scoring or filming in mid-run needs an instance of {settings.run.evaluation_env.env_id} "
                    f"beside the {settings.num_envs} that training keeps open, and opening it raised "
                    f"{type(error).__name__}: {str(error).rstrip('.')}. Lower --num-envs. Or score only at the end: "
                    "leave out --eval-every and --capture-video, and give a study --evaluations 1."
                ) from error
            return evaluator

        self._once(("beside training", id(evaluator)), tried)

    def _env(self, recipe: EnvRecipe) -> Env:
        return self._once(recipe, lambda: build_env(recipe))

    def _once(self, key: object, build: Callable[[], Value]) -> Value:
        holder = self._holder(repr(key))
        if not holder:
            holder.append(build())
        return holder[0]


def _check_self_play(settings: Settings) -> None:
    """Raises unless the run asks for self-play, and its agent would count the other player's gains as losses."""
    if not settings.run.self_play:
        raise InputError(f"{settings.run.env_id} is a game with turns, so it needs --self-play.")
    spec = spec_of(settings.agent)
    if not (spec and spec.self_play):
        raise InputError(
            f"{settings.agent.name} cannot learn by self-play, as dqn, rainbow, pqn and ppo can. An agent of your own "
            "has to take its discounts from learning.discounts, and to have self_play=True in its SPEC."
        )
