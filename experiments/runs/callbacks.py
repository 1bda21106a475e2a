"""What CleanRL's flags add to a run: TensorBoard events, videos, a model file and deterministic cuDNN."""

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tandemrl._errors import InputError
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.config.settings import Settings
from tandemrl.jaxenvs.adapters.extras import require

if TYPE_CHECKING:
    from tandemrl.agents.progress import Progress
    from tandemrl.bridge.vector import VectorEnv
    from tandemrl.experiments.evaluation.evaluator import Scores

_VIDEOS = 5
"""After the one at step 0."""


class Extras:
    """A context manager. Making it checks the flags, and writes nothing."""

    def __init__(self, settings: Settings, envs: "VectorEnv", resumed_at: int | None = None) -> None:
        from tandemrl.experiments.evaluation.evaluator import Evaluator
        from tandemrl.jaxenvs.adapters.host import HostEnv

        self.on_host = isinstance(envs.env, HostEnv)
        self._settings, self._envs, self._resumed_at = settings, envs, resumed_at
        self._filmed = 0 if resumed_at is None else self._fifth(resumed_at) + 1
        self._board: Any = None
        self._camera: Evaluator | None = None
        if settings.run.tensorboard:
            require("tensorboard", "tensorboard")
        if settings.run.capture_video:
            self._camera = Evaluator(envs.env, 1, envs.device)
            if not self._camera.renders:
                raise InputError(f"{settings.run.env_id} cannot render, so --capture-video has nothing to film.")
            self._camera.check_rendering()

    def __enter__(self) -> Self:
        from torch.backends import cudnn

        self._deterministic, cudnn.deterministic = cudnn.deterministic, self._settings.run.torch_deterministic
        return self

    def __exit__(self, *_: object) -> None:
        from torch.backends import cudnn

        cudnn.deterministic = self._deterministic
        if self._board is not None:
            self._board.close()

    def open(self, folder: Path) -> Any:
        """Returns the TensorBoard writer, if there is one."""
        self._folder = folder
        if self._settings.run.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder), purge_step=self._resumed_at and self._resumed_at + 1)
            rows = (f"|{name}|{value}|" for name, value in self._settings.record().items())
            self._board.add_text("hyperparameters", "\n".join(["|option|value|", "|-|-|", *rows]))
        return self._board

    def follow(self, progress: "Progress") -> None:
        reached = self._fifth(progress.step)
        if self._camera is not None and reached >= self._filmed:
            self._filmed = reached + 1
            (self._folder / run_folder.VIDEOS).mkdir(exist_ok=True)
            self._camera.run(progress.policy, self._settings.values["seed"], film=True)
            self._camera.write_gif(self._folder / run_folder.VIDEOS / f"step-{progress.step}.gif")

    def finish(self, progress: "Progress", scores: "Scores") -> None:
        if self._board is not None:
            for index, value in enumerate(scores.returns):
                self._board.add_scalar("eval/episodic_return", value, index)
        if self._settings.run.save_model:
            self._save_model(progress)

    def _fifth(self, step: int) -> int:
        return min(_VIDEOS * step // self._settings.values["total_timesteps"], _VIDEOS)

    def _save_model(self, progress: "Progress") -> None:
        from tandemrl.experiments.storage import cleanrl_models

        agent, values = self._settings.agent, self._settings.values
        if obstacle := cleanrl_models.obstacle(agent.reference, values, self._envs.single_observation_space):
            warnings.warn(f"{obstacle}, so the model is saved in {run_folder.CHECKPOINT} alone.", stacklevel=2)
            return
        path = self._folder / (run_folder.file_name(self._settings.run.exp_name or agent.name) + cleanrl_models.SUFFIX)
        cleanrl_models.write(path, agent.name, progress.state_dict())
        print(f"Model saved to {path}", flush=True)
