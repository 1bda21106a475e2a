"""One run, from its settings to its folder. Its owner says how far it goes, and does any printing and tracking."""

import contextlib
import math
import shutil
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandemrl import __version__
from tandemrl._errors import InputError
from tandemrl.experiments.runs import capacity
from tandemrl.experiments.storage import run_folder
from tandemrl.experiments.config.agent_files import agents_for
from tandemrl.experiments.runs.callbacks import Extras
from tandemrl.experiments.runs.interrupts import Interrupted, Interrupts
from tandemrl.experiments.storage.metrics import MetricsLog
from tandemrl.experiments.config.settings import Settings
from tandemrl.jaxenvs.registry import make

if TYPE_CHECKING:
    import torch

    from tandemrl.agents.progress import Progress
    from tandemrl.experiments.evaluation.evaluator import Evaluator, Scores
    from tandemrl.jaxenvs.core import Env

_WORK_FOR_THREADS = 5_000_000
"""Policy weights times batch size. Below this, waking a second thread costs more than it saves."""
_SECONDS_BETWEEN_CHECKPOINTS = 120.0
_KEPT_ENVS = 32
_SEEDS_APART = 1_000_003


def evaluation_seed(seed: int) -> int:
    """The seed of a run's evaluations: fixed by the training seed, and never equal to it."""
    derived = zlib.crc32(f"evaluation {seed}".encode()) >> 1
    return derived + (derived == seed)


class Envs:
    """Makes each env and evaluator once, so that runs which share it share their compiled programs."""

    def __init__(self) -> None:
        self._slot = lru_cache(_KEPT_ENVS)(lambda *key: [])

    def env(self, env_id: str, kwargs: dict[str, Any]) -> "Env":
        return self._once(lambda: make(env_id, **kwargs), env_id, kwargs)

    def evaluator(self, settings: Settings, device: "torch.device") -> "Evaluator":
        from tandemrl.experiments.evaluation.evaluator import Evaluator

        env_id, kwargs, episodes = settings.run.env_id, settings.run.scored_on, settings.run.eval_episodes
        return self._once(
            lambda: Evaluator(self.env(env_id, kwargs), episodes, device), env_id, kwargs, episodes, device
        )

    def for_training(self, settings: Settings) -> "Env":
        env_id = settings.run.env_id
        env, scored = self.env(env_id, settings.run.env_kwargs), self.env(env_id, settings.run.scored_on)
        for name in ("observation_space", "action_space"):
            if type(ours := getattr(env, name)) is not type(theirs := getattr(scored, name)) or (
                ours != theirs and not (hasattr(ours, "low") and ours.shape == theirs.shape)
            ):
                raise InputError(
                    f"With {settings.run.env_kwargs}, {env_id} has another {name.replace('_', ' ')} than the env "
                    "that the policy is scored on."
                )
        return env

    def _once(self, build: Callable[[], Any], *key: Any) -> Any:
        if not (slot := self._slot(repr(key))):
            slot.append(build())
        return slot[0]


class Run(contextlib.ExitStack):
    """Making it checks every option, and writes nothing. It continues from `checkpoint`, if there is one.

    A run that is not `resumable` saves its policy alone, and only when asked.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        checkpoint: dict[str, Any] | None = None,
        resumable: bool = True,
        source: Envs | None = None,
        started: float | None = None,
    ) -> None:
        super().__init__()
        saved = checkpoint or {}
        self._started = (started or time.perf_counter()) - saved.get("seconds", 0.0)
        self._timing: dict[str, float] = saved.get("timing") or {"compile": 0.0, "collect": 0.0, "learn": 0.0}
        self._saved_log, self._resumable = saved.get("log"), resumable
        self.saved_step: int | None = saved.get("step")
        """Where the latest checkpoint is."""
        self.opened = False
        """Whether it has a folder. Of several ranks, only the first does."""
        self._save_at = time.perf_counter() + _SECONDS_BETWEEN_CHECKPOINTS
        self.total_steps: int = settings.values["total_timesteps"]
        try:
            self._build(settings, _own_state(saved), source or Envs())
        except BaseException:
            self.close()
            raise

    @property
    def seconds(self) -> float:
        return round(time.perf_counter() - self._started, 3)

    def create(self, requested: Path | None) -> None:
        """Starts a new folder."""
        agent, options = self.settings.agent, self.settings.run
        name = f"{options.env_id}-{options.exp_name or agent.name}-{self.settings.values['seed']}"
        folder = run_folder.create(requested, name, self.settings.to_toml())
        self.enter_context(run_folder.locked(folder))
        if not agent.builtin:
            shutil.copyfile(agent.path, folder / run_folder.AGENT)
        self._open(folder)
        self._record()

    def reopen(self, folder: Path) -> None:
        """Goes on in the folder that the checkpoint came from, which the caller has locked."""
        run_folder.remove_scratch(folder)
        finished = (folder / run_folder.RESULT).exists()
        self._open(folder)
        self.log.load_state_dict(self._saved_log, finished=finished)
        if self.progress.step != self.saved_step:
            self._record()
        if finished:  # In this order, a kill at any point leaves the run either finished or extended.
            run_folder.write_checkpoint(folder, run_folder.read_checkpoint(folder) | {"log": self.log.state_dict()})
        run_folder.write_text(folder / run_folder.CONFIG, self.settings.to_toml())
        (folder / run_folder.RESULT).unlink(missing_ok=True)

    def advance(self, until: float = math.inf, watch: Callable[["Progress"], None] = lambda progress: None) -> None:
        """Trains up to step `until`, or to the loop's end. A signal raises `Interrupted`, after a checkpoint."""
        from tandemrl.agents import ranks

        with Interrupts() if self._resumable else contextlib.nullcontext(Interrupts()) as interrupts:
            while self.progress.step < until and self._next():
                watch(self.progress)
                due, signal = ranks.largest(self._checkpoint_due(), interrupts.pending)
                if due or signal:
                    self.save()
                if signal:
                    raise Interrupted(signal)
            if until == math.inf and self.saved_step != self.progress.step:
                self.save()
            if interrupts.pending:
                raise Interrupted(interrupts.pending)

    def save(self) -> None:
        """Writes a checkpoint, unless the run has diverged since the one before."""
        from tandemrl.agents import ranks
        from tandemrl.experiments.runs.divergence import check_ranks_agree, check_state, check_weights

        began, progress = time.perf_counter(), self.progress
        check_weights(progress.step, progress.policy)
        check_ranks_agree(progress.policy)
        contents: dict[str, Any] = {"step": int(progress.step), "updates": int(progress.updates)}
        if self._resumable:
            check_state(progress.step, state := progress.state_dict())
            contents["state"], *contents["other_ranks"] = ranks.gathered(state)
        if self.opened:
            if self._resumable:
                contents |= {"log": self.log.state_dict(), "timing": self._timing, "seconds": self.seconds}
            run_folder.write_checkpoint(self.folder, contents | {"policy": progress.policy.state_dict()})
        self.saved_step, now = int(progress.step), time.perf_counter()
        self._save_at = now + max(_SECONDS_BETWEEN_CHECKPOINTS, 20 * (now - began))

    def evaluate(self, *, film: bool = False) -> tuple["Scores", dict[str, Any]]:
        """Scores the policy as it is now. The run goes on as if this had not happened."""
        from tandemrl.experiments.runs.divergence import check_weights

        check_weights(self.progress.step, self.progress.policy)
        seed = evaluation_seed(self.settings.values["seed"])
        scores = self.evaluator.run(self.progress.policy, seed, film=film)
        return scores, self.evaluator.summarize(scores, seed)

    def finish(self, *, gif: bool = True, logged: Callable[[], None] = lambda: None) -> tuple["Scores", dict[str, Any]]:
        """After the loop's end: evaluates and writes the result. Calls `logged` once the metrics are complete."""
        last, options = self.progress, self.settings.run
        film = gif and self.evaluator.renders and (options.capture_video or not self._extras.on_host)
        scores, summary = self.evaluate(film=film)
        self._extras.finish(last, scores)
        self.log.flush({f"eval/{name}": summary[name] for name in ("mean", "std", "mean_length", "terminated")})
        logged()
        if film:
            self._save_gif()
        result = {
            "version": __version__,
            "agent": self.settings.agent.reference,
            "env_id": options.env_id,
            "seed": self.settings.values["seed"],
            "steps": int(last.step),
            "updates": int(last.updates),
            "seconds": self.seconds,
            "timing": {name: round(seconds, 3) for name, seconds in self._timing.items()},
            "eval": summary,
            "mlflow_run_id": None,
        }
        run_folder.write_json(self.folder / run_folder.RESULT, result)
        return scores, summary

    def _build(self, settings: Settings, state: dict[str, Any] | None, source: Envs) -> None:
        import torch

        from tandemrl.agents import ranks
        from tandemrl.bridge.interop.devices import resolve_device, use_compilation_cache
        from tandemrl.bridge.vector import vectorize
        from tandemrl.bridge.envs.base import Hooks
        from tandemrl.experiments.runs.divergence import RolloutCheck

        use_compilation_cache()
        agent, options = settings.agent, settings.run
        config = agent.module.Config(**settings.values)
        device, env = resolve_device(options.device if options.cuda else "cpu"), source.for_training(settings)
        capacity.check_memory(settings.values, env, device)
        hooks = Hooks(check_rollout=RolloutCheck(self.saved_step or 0), seed_offset=ranks.rank * _SEEDS_APART)
        envs = self.envs = vectorize(env, config.num_envs, device, hooks)
        self.callback(envs.close)
        self._loop = iter(agent.module.train(config, envs, *([] if state is None else [state])))
        self.callback(getattr(self._loop, "close", lambda: None))
        try:
            first = next(self._loop, None)
        except InputError as error:
            fitting = agents_for(envs.single_action_space)
            if fitting and agent.name not in fitting and "action" in str(error):
                raise InputError(f"{error} Agents that fit {options.env_id}: {', '.join(fitting)}.") from None
            raise
        if first is None:
            raise InputError(f"train() in {agent.path} yielded no Progress.")
        if first.step < (self.saved_step or 0):
            raise InputError(f"train() in {agent.path} starts again at step {first.step}, whatever its `state` is.")
        if ranks.rank and state is None:  # One seed has given every rank the same weights. From here on they differ.
            torch.manual_seed(config.seed + hooks.seed_offset)
        ranks.largest(0)  # No file changes before every rank has read it.
        self.progress: Progress = first
        threads = self.enter_context(_torch_threads(options.threads or _default_threads(settings, device, first)))
        self.settings = replace(settings, run=replace(options, device=str(device), threads=threads))
        self.evaluator = source.evaluator(settings, device)
        self._extras = self.enter_context(Extras(self.settings, envs, self.saved_step))

    def _open(self, folder: Path) -> None:
        self.folder = folder
        self.log = MetricsLog(folder / run_folder.METRICS, self.total_steps, self._extras.open(folder))
        self.opened = True

    def _record(self) -> None:
        from tandemrl.experiments.runs.divergence import check_losses

        if self.opened:
            self.log.add(self.progress.step, self.progress.metrics)
        check_losses(self.progress.step, self.progress.metrics)
        self._extras.follow(self.progress)

    def _next(self) -> bool:
        from tandemrl.bridge.interop import clock
        from tandemrl.experiments.runs.divergence import check_weights

        before, entered = clock.totals(), time.perf_counter()
        try:
            following = next(self._loop, None)
        except InputError:  # An invalid action may be the first sign.
            check_weights(self.progress.step, self.progress.policy)
            raise
        spent = {name: seconds - before[name] for name, seconds in clock.totals().items()}
        spent["learn"] = max(time.perf_counter() - entered - sum(spent.values()), 0.0)
        self._timing = {name: seconds + spent[name] for name, seconds in self._timing.items()}
        if following is not None:
            self.progress = following
            self._record()
        return following is not None

    def _checkpoint_due(self) -> bool:
        if not self._resumable:
            return False
        if every := self.settings.run.checkpoint_every:
            return self.progress.step // every > (self.saved_step or 0) // every
        return time.perf_counter() >= self._save_at

    def _save_gif(self) -> None:
        try:
            self.evaluator.write_gif(self.folder / run_folder.GIF)
        except Exception as error:  # A fault in an env's drawing must not fail a finished run.
            warnings.warn(f"{run_folder.GIF} was not written: {type(error).__name__}: {error}", stacklevel=2)


def _own_state(checkpoint: dict[str, Any]) -> dict[str, Any] | None:
    from tandemrl.agents import ranks

    if "state" not in checkpoint:
        return None
    states = [checkpoint["state"], *checkpoint.get("other_ranks", [])]
    if len(states) != ranks.size:
        how = f"under torchrun with {len(states)} ranks" if len(states) > 1 else "without torchrun"
        raise InputError(f"This run was started {how}, and must be resumed in the same way.")
    return states[ranks.rank]


def _default_threads(settings: Settings, device: "torch.device", progress: "Progress") -> int | None:
    work = sum(weight.numel() for weight in progress.policy.parameters()) * settings.values.get("batch_size", 256)
    little = settings.values.get("jit") or work < _WORK_FOR_THREADS
    return 1 if little and device.type == "cpu" else None


@contextlib.contextmanager
def _torch_threads(count: int | None) -> Iterator[int]:
    import torch

    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield count or previous
    finally:
        torch.set_num_threads(previous)
