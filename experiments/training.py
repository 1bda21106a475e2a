"""One run, from its options to its folder. torch and JAX are imported only once the options have been read."""

import contextlib
import gc
import os
import shutil
import threading
import time
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tandemrl import __version__
from tandemrl._errors import InputError
from tandemrl.experiments import run_folder
from tandemrl.experiments.catalog import agents_for, find_agent
from tandemrl.experiments.display import ProgressBar, describe_result
from tandemrl.experiments.extras import Extras
from tandemrl.experiments.metrics import MetricsLog
from tandemrl.experiments.settings import Settings, resolve
from tandemrl.experiments.sidecar import Sidecar

if TYPE_CHECKING:
    from torch import nn

    from tandemrl.agents.progress import Progress
    from tandemrl.experiments.evaluation import Evaluator, Scores

_WORK_FOR_THREADS = 5_000_000
"""Policy weights times batch size. Below this, waking a second thread costs more than it saves."""


@dataclass(frozen=True, kw_only=True)
class Result:
    """What `train` returns."""

    policy: "nn.Module"
    """Observations in, greedy actions out."""
    eval: "Scores"
    run_dir: Path


def train(agent: str | os.PathLike[str], env_id: str | None = None, **options: Any) -> Result:
    """Trains `agent`, a name or the path of a file, then evaluates it and fills a run folder.

    The keywords are the flags of `tandemrl train AGENT --help`, with underscores. Bad input raises a `ValueError`
    before anything is written.
    """
    return run(resolve(find_agent(agent), {"env_id": env_id, **options}))


def evaluation_seed(seed: int) -> int:
    """The seed of a run's final evaluation: fixed by the training seed, and never equal to it."""
    derived = zlib.crc32(f"evaluation {seed}".encode()) >> 1
    return derived + (derived == seed)


def run(settings: Settings, *, own_process: bool = False) -> Result:
    """Carries out a run. `own_process` allows changes to the garbage collector that outlast the call."""
    started = time.perf_counter()
    requested = Path(settings.run.run_dir).expanduser() if settings.run.run_dir else None
    if requested is not None:
        run_folder.check_free(requested)
    with contextlib.ExitStack() as stack:
        sidecar = stack.enter_context(Sidecar(track=settings.run.track))
        with _collector_paused(freeze=own_process):
            from tandemrl.bridge import clock
            from tandemrl.experiments.evaluation import Evaluator

            envs, loop, first = _build(settings)
        stack.callback(envs.close)
        stack.callback(getattr(loop, "close", lambda: None))
        threads = stack.enter_context(_torch_threads(settings.run.threads or _default_threads(settings, envs, first)))
        settings = replace(settings, run=replace(settings.run, device=str(envs.device), threads=threads))
        evaluator = Evaluator(envs.env, settings.run.eval_episodes, envs.device)
        extras = stack.enter_context(Extras(settings, envs))

        folder = _open_folder(settings, requested)
        sidecar.start(folder, settings.record())
        log = MetricsLog(folder / run_folder.METRICS, settings.values["total_timesteps"], extras.open(folder))
        stack.callback(log.flush)
        before = clock.totals()
        last, inside = _follow(loop, first, log, settings.values["total_timesteps"], evaluator, extras)
        timing = {name: clock.totals()[name] - before[name] for name in ("compile", "collect")}
        timing["learn"] = max(inside - sum(timing.values()), 0.0)

        if not last.updates and "learning_starts" in settings.values:
            warnings.warn("The run ended before its first update: lower learning_starts, or run longer.", stacklevel=3)
        _save_checkpoint(folder, last)
        sidecar.log_model(last.policy, int(last.step))
        seed = evaluation_seed(settings.values["seed"])
        film = evaluator.renders and (settings.run.capture_video or not extras.on_host)
        scores = evaluator.run(last.policy, seed, film=film)
        extras.finish(last, scores)
        summary = evaluator.summarize(scores, seed)
        log.flush({f"eval/{name}": summary[name] for name in ("mean", "std", "mean_length", "terminated")})
        sidecar.draw_curve()
        result = {
            "version": __version__,
            "agent": settings.agent.reference,
            "env_id": settings.run.env_id,
            "seed": settings.values["seed"],
            "steps": int(last.step),
            "updates": int(last.updates),
            "seconds": round(time.perf_counter() - started, 3),
            "timing": {name: round(seconds, 3) for name, seconds in timing.items()},
            "eval": summary,
            "mlflow_run_id": None,
        }
        run_folder.write_result(folder, result)
        if film:
            _save_gif(folder, evaluator)
    result |= {"seconds": round(time.perf_counter() - started, 3), "mlflow_run_id": sidecar.run_id}
    run_folder.write_result(folder, result)
    shown = folder.relative_to(Path.cwd()) if folder.is_relative_to(Path.cwd()) else folder
    print(describe_result(result, str(shown)), flush=True)
    return Result(policy=last.policy, eval=scores, run_dir=folder)


def _build(settings: Settings) -> tuple[Any, Iterator["Progress"], "Progress"]:
    """The envs, the agent's loop and its report at step 0, by which point every option has been checked."""
    from tandemrl.bridge.devices import use_compilation_cache
    from tandemrl.bridge.vector import make_vec

    use_compilation_cache()
    agent, options = settings.agent, settings.run
    config = agent.module.Config(**settings.values)
    device = options.device if options.cuda else "cpu"
    envs = make_vec(options.env_id, config.num_envs, device=device, env_kwargs=options.env_kwargs)
    space = envs.single_action_space
    fitting = agents_for(space)
    try:
        loop = iter(agent.module.train(config, envs))
        first = next(loop, None)
    except InputError as error:
        if fitting and agent.name not in fitting and "action" in str(error):
            raise InputError(f"{error} Agents that fit {options.env_id}: {', '.join(fitting)}.") from None
        raise
    if first is None:
        raise InputError(f"train() in {agent.path} yielded no Progress.")
    return envs, loop, first


def _open_folder(settings: Settings, requested: Path | None) -> Path:
    agent, options, seed = settings.agent, settings.run, settings.values["seed"]
    folder = run_folder.create(
        requested, f"{options.env_id}-{options.exp_name or agent.name}-{seed}", settings.to_toml()
    )
    if not agent.builtin:
        shutil.copyfile(agent.path, folder / run_folder.AGENT)
    preset = f"preset {options.preset}" if options.preset else "no preset"
    learner = "jit" if settings.values.get("jit") else "eager"
    print(f"Training {agent.name} on {options.env_id}: {preset}, seed {seed}, {options.device}, {learner}", flush=True)
    return folder


def _follow(
    loop: Iterator["Progress"],
    progress: "Progress",
    log: MetricsLog,
    total_steps: int,
    evaluator: "Evaluator",
    extras: Extras,
) -> tuple["Progress", float]:
    """Runs the loop to its end. Returns its last report, and the seconds spent inside it."""
    bar = ProgressBar(total_steps)
    compiler = threading.Thread(target=_compile_quietly, args=(evaluator,))
    inside = 0.0
    try:
        while True:
            log.add(progress.step, progress.metrics)
            bar.update(progress.step, log.latest_return)
            extras.follow(progress)
            if progress.updates and compiler.ident is None:  # The agent's own compiling is over, so a core is free.
                compiler.start()
            entered = time.perf_counter()
            following = next(loop, None)
            inside += time.perf_counter() - entered
            if following is None:
                return progress, inside
            progress = following
    finally:
        bar.close()
        if compiler.ident is not None:
            compiler.join()


def _compile_quietly(evaluator: "Evaluator") -> None:
    with contextlib.suppress(Exception):  # The evaluation meets the same error, in the main thread.
        evaluator.compile()


def _save_checkpoint(folder: Path, progress: "Progress") -> None:
    contents = {
        "step": int(progress.step),
        "updates": int(progress.updates),
        "policy": progress.policy.state_dict(),
        "state": progress.state_dict(),
    }
    run_folder.write_checkpoint(folder, contents)


def _save_gif(folder: Path, evaluator: "Evaluator") -> None:
    try:
        evaluator.write_gif(folder / run_folder.GIF)
    except Exception as error:  # A fault in an env's drawing must not fail a finished run.
        warnings.warn(f"{run_folder.GIF} was not written: {type(error).__name__}: {error}", stacklevel=2)


def _default_threads(settings: Settings, envs: Any, progress: "Progress") -> int | None:
    work = sum(weight.numel() for weight in progress.policy.parameters()) * settings.values.get("batch_size", 256)
    little = settings.values.get("jit") or work < _WORK_FOR_THREADS
    return 1 if little and envs.device.type == "cpu" else None


@contextlib.contextmanager
def _torch_threads(count: int | None) -> Iterator[int]:
    import torch

    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield count or previous
    finally:
        torch.set_num_threads(previous)


@contextlib.contextmanager
def _collector_paused(*, freeze: bool) -> Iterator[None]:
    """Importing torch and JAX makes a million lasting objects, which the garbage collector would scan many times."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if enabled:
            gc.enable()
