"""One run, from its settings to its finished folder."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from tandemrl._errors import InputError, LateInputError, RunError
from tandemrl._version import __version__
from tandemrl.agents import ranks
from tandemrl.agents.encoders import describe_encoder
from tandemrl.agents.progress import Progress
from tandemrl.bridge.interop.devices import resolve_device, use_compilation_cache
from tandemrl.experiments.config.settings import Settings, plain
from tandemrl.experiments.deploy.mlflow_model import stage_model
from tandemrl.experiments.evaluation.evaluator import Scores
from tandemrl.experiments.evaluation.policies import evaluating
from tandemrl.experiments.evaluation.wrapping import note_wrappers
from tandemrl.experiments.runs import capacity, divergence
from tandemrl.experiments.runs.agent_loop import AgentLoop
from tandemrl.experiments.runs.agent_specs import sizes_of
from tandemrl.experiments.runs.callbacks import callbacks_for
from tandemrl.experiments.runs.env_cache import EnvCache
from tandemrl.experiments.runs.exclusive import ONE_RUN
from tandemrl.experiments.runs.interrupts import Interrupted, Interrupts
from tandemrl.experiments.runs.isolation import streams_as_text
from tandemrl.experiments.runs.member import Member
from tandemrl.experiments.runs.pacing import RunDirector
from tandemrl.experiments.runs.scoring import Scoring, Summary, as_metrics, aside
from tandemrl.experiments.runs.torch_settings import default_threads, deterministic_cudnn, torch_threads
from tandemrl.experiments.runs.user_callback import UserCallback, asks_to_stop
from tandemrl.experiments.runs.warm_start import WarmStart
from tandemrl.experiments.storage import atomic, run_folder, versioned
from tandemrl.experiments.storage.checkpoints import Checkpoint, read_checkpoint, write_checkpoint
from tandemrl.experiments.storage.metrics import UPDATES, MetricsLog
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.wrappers.legal import refuse_a_misnamed_mask

_STEPS_FOR_WHOLE_ROUNDS = 1_000_000
"""On a CPU, a shorter run seldom earns back the seconds by which a whole round compiles longer than its parts."""
_SECONDS_BETWEEN_CHECKPOINTS = 120.0
_TRAINING_PER_SAVE = 20
"""A slow checkpoint is followed by at least this many times its duration of training."""


@contextlib.contextmanager
def _as_run_error() -> Iterator[None]:
    """An `InputError` promises that nothing was written. This converts one that comes later than that."""
    try:
        yield
    except InputError as error:
        raise LateInputError(str(error)) from error


class Run(contextlib.ExitStack):
    """One agent in training, with the folder that records it. Use it as a context manager.

    Making it builds the envs and the agent, which checks every option, and writes nothing. Its owner then calls
    `create` or `reopen`, `advance` as often as it likes, and `finish`. Printing and tracking are the owner's job.

    Args:
        checkpoint: The checkpoint to go on from, if any.
        resumable: Whether checkpoints hold the agent's whole state, and are written as training goes. Otherwise they
            hold the policy alone, and are written at the end or on request.
        cache: Shares envs and their compiled programs with other runs.
        callback: The user's function, which sees each `Progress` and may end the training.
        started: When the run began, by `time.perf_counter`, if that was before this call.
        member: Its part in a population, if it has one.
    """

    def __init__(
        self,
        settings: Settings,
        *,
        checkpoint: Checkpoint | None = None,
        resumable: bool = True,
        cache: EnvCache | None = None,
        callback: UserCallback | None = None,
        started: float | None = None,
        member: Member | None = None,
    ) -> None:
        super().__init__()
        self._member = member
        self._cache = cache or EnvCache()
        saved = checkpoint or {}
        self._started = (started or time.perf_counter()) - saved.get("seconds", 0.0)
        self._saved_log = saved.get("log")
        self._resumable = resumable
        self._next_save = time.perf_counter() + _SECONDS_BETWEEN_CHECKPOINTS
        self.total_steps = settings.total_steps
        self.saved_step: int | None = saved.get("step")
        """The step of the latest checkpoint."""
        self._saved_updates: int = saved.get("updates", 0)
        self.is_saved = bool(saved)
        """Whether that checkpoint is of the latest report."""
        self.opened = False
        """Whether the run has its folder. Under torchrun, only the first rank ever does."""
        self._user_callback = callback
        self._unseen: Progress | None = None
        """The first report of a new run, until the user's callback has seen it."""
        try:
            self.enter_context(ONE_RUN)
            with capacity.out_of_memory_as(InputError, "Lower the sizes of the networks, the envs or the memory."):
                self._build(settings, saved)
        except BaseException:
            self.close()
            raise

    @property
    def progress(self) -> Progress:
        """The agent's latest report."""
        return self._loop.progress

    @property
    def seconds(self) -> float:
        """How long the run has taken, with its time before any resume."""
        return round(time.perf_counter() - self._started, 3)

    @property
    def encoder(self) -> str | None:
        """The policy's observation encoder in words: the user's class or the default one, if it has either."""
        network = self.settings.values.get("network")
        return str(plain(network)) if network else describe_encoder(self.progress.policy)

    def warn_of_likely_mistakes(self) -> None:
        """Warns if the run has too few steps to learn anything."""
        capacity.warn_if_short(self._sizes, self.total_steps, self.settings.num_envs, self._loop.envs.num_agents)

    def create(self, requested: Path | None) -> None:
        """Starts the run's folder: `requested`, or else a new one in ./runs."""
        settings = self.settings
        name = f"{settings.run.env_id}-{settings.display_name}-{settings.seed}"
        folder = run_folder.create(requested, name, settings.to_toml())
        self.enter_context(atomic.locked(folder))
        if not settings.agent.builtin:
            (folder / run_folder.AGENT).write_bytes(settings.agent.source)
        self._open(folder)
        self._unseen = self._record()

    def reopen(self, folder: Path) -> None:
        """Goes on in the folder that the checkpoint came from. The caller has locked it."""
        atomic.remove_scratch(folder)
        finished = (folder / run_folder.RESULT).exists()
        self._open(folder)
        self.log.load_state_dict(self._saved_log, finished=finished)
        self.is_saved = self.progress.step == self.saved_step
        if not self.is_saved:
            self._unseen = self._record()
        if finished:  # In this order, a kill at any point leaves the run either finished or extended.
            write_checkpoint(folder, read_checkpoint(folder) | {"log": self.log.state_dict()})
        atomic.write_text(folder / run_folder.CONFIG, self.settings.to_toml())
        (folder / run_folder.RESULT).unlink(missing_ok=True)

    @_as_run_error()
    def advance(self, until: float = math.inf, on_progress: Callable[[Progress], None] = lambda _: None) -> None:
        """Trains up to step `until`, to the end of the agent's loop, or until the user's callback says to stop.

        In a resumable run, Ctrl-C and SIGTERM wait for the next `Progress`, save a checkpoint and raise `Interrupted`.
        """
        interrupts = self._member.commons.interrupts if self._member else Interrupts()
        advice = "Lower --vmap." if self._member else "Lower --batch-size, --num-envs or the networks' sizes."
        out_of_memory = capacity.out_of_memory_as(RunError, advice)
        with interrupts if self._resumable and not self._member else contextlib.nullcontext(), out_of_memory:
            stopped = self._is_stopped_at_first()
            while not stopped and self.progress.step < until and self._next_report(until):
                stopped = self._take_report(on_progress)
                due, signal = ranks.largest(self._checkpoint_due(), interrupts.pending)
                if due or signal:
                    self.save()
                if signal:
                    raise Interrupted(signal)
            if until == math.inf:
                self._loop.audit()
                if not self.is_saved:
                    self.save()
            if interrupts.pending:
                raise Interrupted(interrupts.pending)

    def check_room_for(self, members: int) -> None:
        """Refuses a population of so many runs like this one, if it cannot fit."""
        config = self.settings.build_config(self._loop.envs.num_agents)
        capacity.check_population(members, self._sizes, config, self._loop.envs.env, self.device, self.progress.policy)

    def save(self) -> None:
        """Writes a checkpoint. If the run has diverged, it raises instead, and the previous checkpoint stays."""
        began = time.perf_counter()
        progress = self.progress
        divergence.check_weights(progress.step, progress.policy)
        divergence.check_ranks_agree(progress.policy)
        contents: Checkpoint = {"step": int(progress.step), "updates": int(progress.updates)}
        if self._resumable:
            state = progress.state_dict()
            divergence.check_state(progress.step, state)
            contents["state"], *contents["other_ranks"] = ranks.gathered(state)
            contents["streams"] = ranks.gathered(streams_as_text())
        if self.opened:
            if self._resumable:
                contents |= {"log": self.log.state_dict(), "timing": self._loop.timing, "seconds": self.seconds}
                contents["info"] = self._loop.infos.state_dict()
            write_checkpoint(self.folder, contents | {"policy": progress.policy.state_dict()})
        self.saved_step, self._saved_updates, self.is_saved = int(progress.step), int(progress.updates), True
        now = time.perf_counter()
        self._next_save = now + max(_SECONDS_BETWEEN_CHECKPOINTS, _TRAINING_PER_SAVE * (now - began))

    @_as_run_error()
    def evaluate(self) -> tuple[Scores, Summary]:
        """Scores the policy as it is now. Training goes on afterwards as if this had not happened."""
        self.prepare_for_scores()
        return self.scoring.score(self.progress)

    def prepare_for_scores(self) -> None:
        """Raises unless the policy can be scored while the training envs are open."""
        if isinstance(self._loop.envs.env, HostEnv):
            with self._undisturbed():
                self._cache.check_scoring_beside_training(self.settings, self.device)

    @_as_run_error()
    def finish(
        self, *, gif: bool = True, model: bool = True, on_logged: Callable[[], None] = lambda: None
    ) -> tuple[Scores, Summary]:
        """Evaluates the trained policy, leaves it in eval mode, and writes result.json.

        Args:
            gif: Whether to film the first episode, if the env can render.
            model: Whether to stage MLflow's model, if the run is tracked.
            on_logged: Is called as soon as metrics.jsonl is complete.
        """
        envs = self._loop.envs
        if isinstance(envs.env, HostEnv):  # A simulator may allow no more instances than training has had.
            envs.close()
        note_wrappers(self.progress.policy.eval(), self.settings.run.evaluation_env)
        if model and self.settings.run.track:
            stage_model(self.progress.policy, envs.single_observation_space, self.folder)
        if self.settings.run.eval_every:
            self.scoring.compete(self.progress)
        best = self.scoring.best(self.progress)
        # Gymnasium's own envs need extra packages to render, so they are filmed only on request.
        wanted = self.settings.run.capture_video or not isinstance(envs.env, HostEnv)
        film = gif and wanted and self.scoring.evaluator.renders
        scores, summary = self.scoring.score(self.progress, film=film)
        for callback in self._callbacks:
            callback.on_finish(self.progress, scores)
        metrics = as_metrics(summary)
        if best:
            metrics |= {"best/mean": best["eval"]["mean"], "best/std": best["eval"]["std"], "best/step": best["step"]}
        self.log.flush(metrics)
        on_logged()
        if film:
            self._save_gif()
        result = {
            "version": __version__,
            "agent": self.settings.agent.reference,
            "env_id": self.settings.run.env_id,
            "seed": self.settings.seed,
            "encoder": self.encoder,
            "steps": int(self.progress.step),
            "updates": int(self.progress.updates),
            "seconds": self.seconds,
            "timing": {name: round(seconds, 3) for name, seconds in self._loop.timing.items()},
            "eval": summary,
            **({"best": best} if best else {}),
            "mlflow_run_id": None,
        }
        versioned.write_json(self.folder / run_folder.RESULT, result)
        return scores, summary

    def _build(self, settings: Settings, checkpoint: Checkpoint) -> None:
        use_compilation_cache()
        cache = self._cache
        warm_start = WarmStart(settings) if settings.run.init_from and not checkpoint else None
        if warm_start:
            settings = replace(settings, run=warm_start.with_its_rules(settings.run, cache.for_training(settings)))
        options = settings.run
        env = cache.for_training(settings)
        config = settings.build_config(env.num_agents)
        self.device = resolve_device(options.device if options.cuda else "cpu")
        self.enter_context(deterministic_cudnn(options.torch_deterministic))
        if options.whole_rounds is None:
            pays = self.device.type != "cpu" or settings.total_steps >= _STEPS_FOR_WHOLE_ROUNDS
            options = replace(options, whole_rounds=pays)
            settings = replace(settings, run=options)
        if not options.shapes_only:
            refuse_a_misnamed_mask(env)
        self._sizes = sizes_of(settings.agent, config)
        capacity.check_memory(self._sizes, config, env, self.device)
        self.scoring = Scoring(cache.evaluator(settings, self.device), settings.seed, self._member)
        director = self._member or RunDirector()
        self._loop = self.enter_context(AgentLoop(settings, config, env, self.device, checkpoint, warm_start, director))
        if self._member:
            self._member.refuse_if_unfit(settings, env)
        if not checkpoint:  # A restored replay memory has taken its room by now, and would count twice.
            capacity.check_memory(self._sizes, config, env, self.device, self.progress.policy)
        ranks.largest(0)  # A barrier: no file changes before every rank has read it.
        threads = options.threads or default_threads(settings.jit, self.device, self.progress.policy, self._sizes.batch)
        self.enter_context(torch_threads(threads))
        self.settings = replace(settings, run=replace(options, device=str(self.device), threads=threads))
        """The settings as config.toml records them, with the device, the threads and `whole_rounds` decided."""
        if options.eval_every or options.capture_video:
            self.prepare_for_scores()
        with self._undisturbed() if options.capture_video else contextlib.nullcontext():
            self._callbacks = callbacks_for(self.settings, self._loop.envs, self.scoring.evaluator, self.saved_step)
        for callback in self._callbacks:
            self.callback(callback.close)

    @contextlib.contextmanager
    def _undisturbed(self) -> Iterator[None]:
        """A context for trying other instances of the env, which may draw from the run's global random streams."""
        with aside(self.progress.policy), evaluating(self.progress.policy, 0, self.device):
            yield

    def _open(self, folder: Path) -> None:
        self.folder = folder
        self.scoring.open(folder, from_the_start=self.saved_step is None)
        for callback in self._callbacks:
            callback.on_open(folder)
        listeners = [callback.on_metrics for callback in self._callbacks]
        self.log = MetricsLog(folder / run_folder.METRICS, self.total_steps, listeners)
        self.opened = True

    def _next_report(self, until: float) -> bool:
        """Plays a block of rounds. It ends wherever something has to see the agent as it is at that step."""
        self._before = self.progress
        step = self.progress.step
        options = self.settings.run
        stops = [until, *(callback.next_step() for callback in self._callbacks)]
        stops += [(step // every + 1) * every for every in (options.eval_every, options.checkpoint_every) if every]
        if self._loop.infos.has_entries:  # They are tallied for a whole block.
            stops.append(self.log.due if self.opened else step)
        goes_on = self._loop.advance(step if self._user_callback or ranks.size > 1 else min(stops))
        self.is_saved &= not goes_on
        return goes_on

    def _take_report(self, on_progress: Callable[[Progress], None] = lambda _: None) -> bool:
        """Logs, checks and maybe scores the latest `Progress`. Returns whether the user's callback says to stop."""
        stands_still = self.progress.step == self._before.step  # as in training on a data set
        count = {UPDATES: self.progress.updates} if stands_still else {}
        report = self._record(count)
        scores = self._scores_due()
        on_progress(report)
        stopped = self._is_stopped_at(replace(report, metrics=report.metrics | scores))
        is_last = stopped or (report.step >= self.total_steps and not stands_still)  # which has the final scores
        if scores and not is_last:
            self.log.write(scores | count)
        return stopped

    def _record(self, more: dict[str, int] | None = None) -> Progress:
        """Logs and checks the latest `Progress`. Returns it, with the env's info and `more` among its metrics."""
        progress = self.progress
        infos = {f"env/{name}": mean for name, mean in self._loop.infos.take().items()}
        infos = {name: mean for name, mean in infos.items() if name not in progress.metrics}
        metrics = {**(more or {}), **progress.metrics, **{name: mean.value for name, mean in infos.items()}}
        folder = self.folder if self.opened else None
        report = replace(progress, metrics=metrics, seed=self.settings.seed, run_dir=folder)
        rounds = self._loop.rounds(report)
        diverged, error = divergence.first_faulty_loss(rounds, ignored=infos.keys())
        if self.opened:
            self.log.add_rounds(rounds[: diverged + 1], {name: mean.weight for name, mean in infos.items()})
        if error:
            raise error
        for callback in self._callbacks:
            callback.on_progress(report)
        return report

    def _scores_due(self) -> dict[str, float]:
        """The greedy policy's scores, if the latest block has passed a multiple of `eval_every`."""
        every = self.settings.run.eval_every
        if every and self.opened and self._has_passed(every, self._before.step, self._before.updates):
            return as_metrics(self.scoring.compete(self.progress))
        return {}

    def _is_stopped_at_first(self) -> bool:
        first, self._unseen = self._unseen, None
        return first is not None and self._is_stopped_at(first)

    def _is_stopped_at(self, report: Progress) -> bool:
        if self._user_callback is None:
            return False
        try:
            return asks_to_stop(self._user_callback(report))
        except Exception:
            self.save()  # A slip in a callback costs no training.
            raise

    def _checkpoint_due(self) -> bool:
        if not self._resumable:
            return False
        if every := self.settings.run.checkpoint_every:
            return self._has_passed(every, self.saved_step or 0, self._saved_updates)
        return time.perf_counter() >= self._next_save

    def _has_passed(self, every: int, step: int, updates: int) -> bool:
        """Whether a multiple of `every` steps has gone by since then. While the step stands still, updates count."""
        now = self.progress
        return now.step // every > step // every or (
            now.step == self._before.step and now.updates // every > updates // every
        )

    def _save_gif(self) -> None:
        try:
            self.scoring.evaluator.write_gif(self.folder / run_folder.GIF)
        except Exception as error:  # A fault in an env's drawing must not fail a finished run.
            warnings.warn(f"{run_folder.GIF} was not written: {type(error).__name__}: {error}", stacklevel=2)
