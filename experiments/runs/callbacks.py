"""Callbacks: the optional outputs of a run, such as TensorBoard events, videos and CleanRL's model file."""

import importlib
import math
import warnings
from pathlib import Path

import gymnasium

from tandemrl._errors import InputError
from tandemrl.agents.progress import Progress
from tandemrl.bridge.envs.base import VectorEnv
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.evaluation.evaluator import Evaluator, Scores
from tandemrl.experiments.runs.output import say
from tandemrl.experiments.runs.scoring import aside
from tandemrl.experiments.storage import cleanrl_models, run_folder
from tandemrl.jaxenvs.adapters.extras import require

_VIDEOS = 5
"""How many videos a run gets, besides the one at step 0."""


class Callback:
    """Something that follows a run without changing it. Making one checks that it can work, and writes nothing."""

    def on_open(self, folder: Path) -> None:
        """The run has its folder."""

    def next_step(self) -> float:
        """The step from which on it next needs to see the policy."""
        return math.inf

    def on_progress(self, progress: Progress) -> None:
        """The agent has made a report."""

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        """A line has been written to metrics.jsonl."""

    def on_finish(self, progress: Progress, scores: Scores) -> None:
        """The trained policy has been evaluated."""

    def close(self) -> None:
        """The run is over, finished or not."""


def callbacks_for(settings: Settings, envs: VectorEnv, evaluator: Evaluator, resumed_at: int | None) -> list[Callback]:
    """The callbacks that the run's flags ask for. `resumed_at` is the step that a resumed run starts from."""
    callbacks: list[Callback] = []
    if settings.run.tensorboard:
        callbacks.append(TensorBoard(settings, resumed_at))
    if settings.run.capture_video:
        callbacks.append(Videos(settings, envs, evaluator, resumed_at))
    if settings.run.save_model:
        callbacks.append(CleanRLModel(settings, envs.single_observation_space))
    return callbacks


class TensorBoard(Callback):
    """`--tensorboard`: writes the options, the metrics and the final episodes' returns as TensorBoard events."""

    def __init__(self, settings: Settings, resumed_at: int | None) -> None:
        require("tensorboard", "tensorboard")
        self._settings = settings
        self._purge_step = resumed_at + 1 if resumed_at else resumed_at
        """Events from this step on are hidden, since the resumed run writes them again."""

    def on_open(self, folder: Path) -> None:
        writer_class = importlib.import_module("torch.utils.tensorboard").SummaryWriter  # needs the optional package
        self._writer = writer_class(str(folder), purge_step=self._purge_step)
        rows = (f"|{name}|{value}|" for name, value in self._settings.record().items())
        self._writer.add_text("hyperparameters", "\n".join(["|option|value|", "|-|-|", *rows]))

    def on_metrics(self, step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)

    def on_finish(self, progress: Progress, scores: Scores) -> None:
        for index, value in enumerate(scores.returns):
            self._writer.add_scalar("eval/episodic_return", value, index)

    def close(self) -> None:
        if hasattr(self, "_writer"):
            self._writer.close()


class Videos(Callback):
    """`--capture-video`: films one greedy episode at the start, and at each fifth of the run."""

    def __init__(self, settings: Settings, envs: VectorEnv, evaluator: Evaluator, resumed_at: int | None) -> None:
        self._settings = settings
        self._next_video = 0 if resumed_at is None else self._fifths_done(resumed_at) + 1
        # An evaluator of its own would compile a costly env once more.
        self._evaluator = evaluator if evaluator.is_costly else Evaluator(envs.env, 1, envs.device)
        if not self._evaluator.renders:
            raise InputError(f"{settings.run.env_id} cannot render, so --capture-video has nothing to film.")
        self._evaluator.try_out(film=True)

    def on_open(self, folder: Path) -> None:
        self._folder = folder / run_folder.VIDEOS

    def next_step(self) -> float:
        return self._next_video * self._settings.total_steps / _VIDEOS

    def on_progress(self, progress: Progress) -> None:
        fifths = self._fifths_done(progress.step)
        if fifths >= self._next_video:
            self._next_video = fifths + 1
            self._folder.mkdir(exist_ok=True)
            with aside(progress.policy):
                self._evaluator.film(progress.policy, self._settings.seed)
            self._evaluator.write_gif(self._folder / f"step-{progress.step}.gif")

    def _fifths_done(self, step: int) -> int:
        return min(_VIDEOS * step // self._settings.total_steps, _VIDEOS)


class CleanRLModel(Callback):
    """`--save-model`: saves the trained networks in the layout that CleanRL's scripts load."""

    def __init__(self, settings: Settings, observation_space: gymnasium.Space) -> None:
        self._settings = settings
        self._observation_space = observation_space

    def on_open(self, folder: Path) -> None:
        self._path = folder / (run_folder.file_name(self._settings.display_name) + cleanrl_models.SUFFIX)

    def on_finish(self, progress: Progress, scores: Scores) -> None:
        agent = self._settings.agent
        if obstacle := cleanrl_models.obstacle(agent.reference, self._settings.values, self._observation_space):
            warnings.warn(f"{obstacle}, so the model is saved in {run_folder.CHECKPOINT} alone.", stacklevel=2)
            return
        cleanrl_models.write(self._path, agent.name, progress.state_dict())
        say(f"Model saved to {self._path}")
