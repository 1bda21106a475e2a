"""Loading a saved run's policy."""

import os
import tomllib
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from tandemrl._errors import InputError
from tandemrl.agents.legacy import legacy_spaces
from tandemrl.agents.spec import EnvSpaces
from tandemrl.bridge.interop.devices import resolve_device
from tandemrl.bridge.vector import make_vec
from tandemrl.experiments.config.settings import RANDOM_PLAY, RunOptions, Settings
from tandemrl.experiments.config.user_modules import BUILTIN_AGENTS, code_named
from tandemrl.experiments.evaluation.evaluator import Evaluator
from tandemrl.experiments.evaluation.matches import Opponent, on_the_board
from tandemrl.experiments.evaluation.policies import GENERATORS
from tandemrl.experiments.evaluation.wrapping import note_wrappers
from tandemrl.experiments.runs.agent_specs import spec_of
from tandemrl.experiments.runs.envs import build_env, check_fit
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.runs.scoring import evaluation_seed
from tandemrl.experiments.storage import run_folder, study_folder
from tandemrl.experiments.storage.checkpoints import read_checkpoint
from tandemrl.jaxenvs.core import Env

_MAY_NAME_CODE = "network", "env_id", "env_kwargs", "eval_env_id", "eval_env_kwargs"


@dataclass(frozen=True)
class SavedRun:
    """A run folder's policy, with what is needed to score it."""

    policy: nn.Module
    env: Env
    """The env that the run has trained on."""
    device: torch.device
    settings: Settings

    def scored_env(self, options: RunOptions) -> Env:
        """The env that a run with these options is scored on, if the policy can play it."""
        recipe = options.evaluation_env
        env = self.env if recipe == self.settings.run.training_env else build_env(recipe)
        check_fit(options.training_env, self.env, recipe, env)
        return env


def load(
    run_dir: str | os.PathLike[str],
    *,
    best: bool = False,
    device: str | torch.device | None = None,
    trust_code: bool = False,
) -> nn.Module:
    """Loads the policy from a run's latest checkpoint.

    If the run's env was registered under an id, register it again first. If the run had `frame_stack` or
    `action_repeat`, play the policy inside the same `FrameStack` or `ActionRepeat`. `evaluate` sees to that for an id.

    Args:
        run_dir: The run's folder.
        best: Loads the policy that scored best under `eval_every` instead.
        device: Where to put the policy. By default, a GPU if there is one.
        trust_code: Allows the code that the run names to be run. A run made with an agent file, a `network` or a
            `module:Class` env cannot be loaded without it.

    Returns:
        A module in eval mode that takes a batch of observations and gives greedy actions.
    """
    return open_run(Path(run_dir).expanduser(), device, trust_code, best).policy


def open_run(folder: Path, device: str | torch.device | None, trust_code: bool, best: bool = False) -> SavedRun:
    """`load`, with the run's env and settings."""
    study_folder.refuse_as_run(folder)
    settings = run_folder.read_settings(folder, trust_code)
    checkpoint = read_checkpoint(folder, run_folder.BEST if best else run_folder.CHECKPOINT)
    options = settings.run
    trained = build_env(options.training_env)
    device = resolve_device(device)
    # Initialising a network draws random numbers, which must not move the caller's generators.
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with GENERATORS, torch.random.fork_rng(gpus), legacy_spaces(options.legacy_spaces, options.shapes_only):
        policy = _untrained_policy(settings, trained, device)
    try:
        policy.load_state_dict(checkpoint["policy"])
    except (KeyError, RuntimeError) as error:
        raise InputError(
            f"The weights in {folder} do not fit the network that {run_folder.CONFIG} describes: {error}"
        ) from None
    note_wrappers(policy, options.evaluation_env)
    return SavedRun(policy.eval(), trained, device, settings)


def open_opponent(settings: Settings, env: Env, device: torch.device, trust_code: bool = False) -> Opponent:
    """Whom a run with these settings plays on `env`. Without `trust_code`, that run may name only this one's code."""
    name = settings.run.opponent
    if name is None or name == RANDOM_PLAY:
        return Opponent()
    folder = Path(name)
    theirs = run_folder.read_config(folder)
    if not trust_code and (code := code_named(theirs)):
        ours, copy = tomllib.loads(settings.to_toml()), folder / run_folder.AGENT
        same_agent = theirs["agent"] in BUILTIN_AGENTS or (copy.is_file() and not settings.agent.differs_from(copy))
        if not same_agent or any(theirs.get(key) != ours.get(key) for key in _MAY_NAME_CODE):
            raise InputError(
                f"Loading the opponent {folder} would run {code}, and its agent, network and env are not all this "
                "run's own. If you trust it, play it with `tandemrl eval DIR --opponent DIR --trust-code`."
            )
    with warnings.catch_warnings(action="ignore"):  # They are about the env that it was trained on.
        saved = open_run(folder, device, trust_code=True)
    check_fit(saved.settings.run.training_env, saved.env, settings.run.evaluation_env, env)
    on_the_board(saved.policy)  # It refuses one with memory.
    return Opponent(saved.policy, name)


def result_of_finished(folder: Path, device: str | None, trust_code: bool) -> Result:
    """The result of a finished run. Its final evaluation is played again, to get each episode's score."""
    saved = open_run(folder, device, trust_code)
    settings = saved.settings
    env = saved.scored_env(settings.run)
    opponent = open_opponent(settings, env, saved.device, trust_code)
    evaluator = Evaluator(env, settings.run.eval_episodes, saved.device, most_open=settings.num_envs, opponent=opponent)
    scores = evaluator.run(saved.policy, evaluation_seed(settings.seed))
    return Result(policy=saved.policy, eval=scores, run_dir=folder)


def _untrained_policy(settings: Settings, env: Env, device: torch.device) -> nn.Module:
    config = settings.build_config(env.num_agents)
    if spec := spec_of(settings.agent):
        return spec.build_policy(config, EnvSpaces(env.observation_space, env.action_space)).to(device)
    # A file without a SPEC shows its policy only in its first report, for which `train` needs real envs.
    envs = make_vec(env, settings.num_envs, device=device)
    try:
        return next(iter(settings.agent.module.train(config, envs))).policy
    finally:
        envs.close()
