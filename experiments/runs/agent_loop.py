"""An agent's `train` generator, started on its envs and advanced one `Progress` at a time."""

import contextlib
import copy
import inspect
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from tandemrl._errors import ActionSpaceError, BadValueError, InputError
from tandemrl.agents import ranks
from tandemrl.agents.legacy import legacy_spaces
from tandemrl.agents.progress import Progress
from tandemrl.bridge.envs.base import Hooks
from tandemrl.bridge.interop import clock, reads
from tandemrl.bridge.lowering.running.function import LastCalls, is_enabled
from tandemrl.bridge.vector import vectorize
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.evaluation.infos import InfoTally
from tandemrl.experiments.evaluation.policies import GENERATORS
from tandemrl.experiments.runs.agent_specs import agents_for
from tandemrl.experiments.runs.divergence import check_weights
from tandemrl.experiments.runs.isolation import restore_streams, seed_streams
from tandemrl.experiments.runs.pacing import RunDirector
from tandemrl.experiments.runs.warm_start import WarmStart
from tandemrl.experiments.storage.checkpoints import Checkpoint
from tandemrl.jaxenvs.adapters.host import HostEnv
from tandemrl.jaxenvs.core import Env

_SEEDS_BETWEEN_RANKS = 1_000_003


class AgentLoop(contextlib.ExitStack):
    """The running `train` of one agent, with its vector env. Closing it closes both.

    Making it runs `train` up to its first `Progress`, which builds the agent and restores `checkpoint`.

    The agent counts a transition for each member of a team. Outside this class, steps are the env's.

    Args:
        config: An instance of the agent's `Config`.
        checkpoint: The checkpoint to go on from. It is empty for a new run.
        warm_start: The run whose networks a new run starts with, if any.
        director: Plays the agent's rounds.
    """

    def __init__(
        self,
        settings: Settings,
        config: Any,
        env: Env,
        device: torch.device,
        checkpoint: Checkpoint,
        warm_start: WarmStart | None,
        director: RunDirector,
    ) -> None:
        super().__init__()
        self.timing: dict[str, float] = checkpoint.get("timing") or {"compile": 0.0, "collect": 0.0, "learn": 0.0}
        """The seconds spent inside the loop so far, by activity."""
        # Compiled updates come to no harm on faulty data, so their round's checks can wait and be read together.
        self._round = reads.one_round if settings.jit and is_enabled() else contextlib.nullcontext
        state = _state_of_this_rank(checkpoint)
        first_step = checkpoint.get("step", 0)
        self.infos = InfoTally(config.num_envs)
        """Sees the info of every step that the agent's envs take."""
        self._director = director
        self._agents = director.check.agents = env.num_agents
        director.whole, director.check.step = bool(settings.run.whole_rounds), first_step * self._agents
        director.knows_loop = settings.agent.has_builtin_loop
        self._last_calls = LastCalls()
        seed_offset = ranks.rank * _SEEDS_BETWEEN_RANKS
        hooks = Hooks(check_rollout=director.check, infos=self.infos, seed_offset=seed_offset)

        def start(state: dict[str, Any] | None) -> None:
            self.envs = self.enter_context(contextlib.closing(vectorize(env, settings.num_envs, device, hooks)))
            seed_streams(settings.seed + seed_offset)
            torch.manual_seed(settings.seed)  # Every rank starts with the same weights.
            arguments = (config, self.envs) if state is None else (config, self.envs, state)
            with legacy_spaces(settings.run.legacy_spaces, settings.run.shapes_only):
                self._reports: Iterator[Progress] = iter(settings.agent.module.train(*arguments))
                self.callback(getattr(self._reports, "close", lambda: None))
                self.progress = self._first_report(settings, first_step)
                """The agent's latest report."""

        try:
            with GENERATORS, director.directing():
                start(state)
                if warm_start:
                    self._warm_up(warm_start, start, settings)
        except BaseException:
            self.close()
            raise
        if not isinstance(env, HostEnv):  # whose episodes do not outlive a checkpoint
            self.infos.load_state_dict(checkpoint.get("info", {}))
        if "streams" in checkpoint:
            restore_streams(checkpoint["streams"][ranks.rank])
        if ranks.rank and state is None:  # One seed has given every rank the same weights. From here on they differ.
            torch.manual_seed(config.seed + seed_offset)

    def advance(self, stop: float) -> bool:
        """Runs the agent up to its next `Progress`, in a block that ends with the round that reaches step `stop`.

        Returns False if the agent has ended instead.
        """
        self._director.stop = stop * self._agents
        # Of a compiled round's rollouts, the check sees only the faulty ones.
        self._director.check.step = self.progress.step * self._agents
        before = clock.totals()
        started = time.perf_counter()
        try:
            with GENERATORS, self._director.directing(), self._last_calls.noting(), self._round():
                report = self._next_report()
        except (InputError, BadValueError):  # An invalid action or probability may be the first sign of divergence.
            check_weights(self.progress.step, self.progress.policy)
            raise
        spent = {name: seconds - before[name] for name, seconds in clock.totals().items()}
        spent["learn"] = max(time.perf_counter() - started - sum(spent.values()), 0.0)
        self.timing = {name: seconds + spent.get(name, 0.0) for name, seconds in self.timing.items()}
        if report is not None:
            self.progress = report
        return report is not None

    def rounds(self, report: Progress) -> list[tuple[int, dict[str, float]]]:
        """The step and the metrics of each round since the previous call. The last are those of `report`."""
        earlier = [(step // self._agents, metrics) for step, metrics in self._director.take_earlier_rounds()]
        if earlier and report.step <= earlier[-1][0]:
            raise InputError(
                f"train() has played a block beyond step {earlier[-1][0]:,}, but reports step {report.step:,}. After "
                "`steps = play.plan(step, size)`, add `len(steps) * size` to the step."
            )
        for name, value in report.metrics.items():
            for (_, metrics), own in zip(reversed(earlier), reversed(getattr(value, "earlier", ())), strict=False):
                metrics[name] = own
        return [*earlier, (report.step, report.metrics)]

    def audit(self) -> None:
        """Raises if a compiled function of the agent's has been using a stale value."""
        with GENERATORS:
            self._last_calls.audit()

    def _warm_up(self, source: WarmStart, start: Callable[[dict[str, Any]], None], settings: Settings) -> None:
        """Starts `train` again, from its own first state with the saved networks in it. That is its only way in."""
        untrained = self.progress.policy.state_dict()
        policy = source.policy(untrained)
        takes_state = len(inspect.signature(settings.agent.module.train).parameters) > 2
        if takes_state and (state := source.state(copy.deepcopy(self.progress.state_dict()), untrained)):
            self.close()
            start(state)
        self.progress.policy.load_state_dict(policy)

    def _next_report(self) -> Progress | None:
        report = next(self._reports, None)
        return replace(report, step=report.step // self._agents) if report and self._agents > 1 else report

    def _first_report(self, settings: Settings, first_step: int) -> Progress:
        agent = settings.agent
        try:
            report = self._next_report()
        except ActionSpaceError as error:
            fitting = agents_for(self.envs.single_action_space)
            if fitting and agent.name not in fitting:
                raise InputError(f"{error} Agents that fit {settings.run.env_id}: {', '.join(fitting)}.") from None
            raise
        if report is None:
            raise InputError(f"train() in {agent.path} yielded no Progress.")
        if report.step < first_step:
            raise InputError(f"train() in {agent.path} starts again at step {report.step}, whatever its `state` is.")
        return report


def _state_of_this_rank(checkpoint: Checkpoint) -> dict[str, Any] | None:
    if "state" not in checkpoint:
        return None
    states = [checkpoint["state"], *checkpoint.get("other_ranks", [])]
    if len(states) != ranks.size:
        how = f"under torchrun with {len(states)} ranks" if len(states) > 1 else "without torchrun"
        raise InputError(f"This run was started {how}, and must be resumed in the same way.")
    return states[ranks.rank]
