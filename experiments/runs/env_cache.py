"""Envs and evaluators that several runs of one process share."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeVar

import torch

from tandemrl._errors import InputError
from tandemrl.experiments.config.env_recipe import EnvRecipe
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.evaluation.evaluator import Evaluator
from tandemrl.experiments.runs.envs import build_env, check_fit
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env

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
        check_fit(options, env, self._env(options.evaluation_env))
        return env

    def evaluator(self, settings: Settings, device: torch.device) -> Evaluator:
        """The evaluator that scores the run."""
        options = settings.run
        env = self._env(options.evaluation_env)
        most_open = settings.num_envs if isinstance(env, HostEnv) else None
        key = options.evaluation_env, options.eval_episodes, device, most_open
        return self._once(key, lambda: Evaluator(env, options.eval_episodes, device, most_open=most_open))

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
