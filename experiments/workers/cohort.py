"""Runs that train in step under `--vmap`. Those that do the same work share one program, and each fails alone.

Every run keeps its own `train`, which goes as far as asking for a round. Once all have asked, their rounds are played
together, and each run then logs, checks, scores and saves as it would alone.
"""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch

from tandemrl._errors import RunError
from tandemrl.agents.rounds import Round, as_metrics
from tandemrl.bridge.interop import clock, trees
from tandemrl.bridge.lowering.running.calls import PlainCall
from tandemrl.bridge.lowering.running.function import Cache
from tandemrl.bridge.population.ensemble import Ensemble
from tandemrl.bridge.population.merge import MembersDifferError
from tandemrl.bridge.population.noise import draw_key
from tandemrl.experiments.runs import capacity
from tandemrl.experiments.runs.interrupts import Interrupted, Interrupts
from tandemrl.experiments.runs.member import Member
from tandemrl.experiments.runs.progress_bar import ProgressBar
from tandemrl.experiments.workers.failures import RUN_FAILURES, as_run_failures
from tandemrl.experiments.workers.job_run import JobRun
from tandemrl.experiments.workers.jobs import Evaluation

_ADVICE = "Under --vmap that records every member again. Pass what changes to the round as an argument."


@dataclass(eq=False)
class _Seat:
    """One run of the cohort."""

    job_run: JobRun
    member: Member
    error: Exception | None = None
    has_ended: bool = False
    """Whether its agent's loop has ended, or its callback has stopped it."""
    call: PlainCall | None = None
    """The round that it has asked for last."""
    key: np.ndarray = field(default_factory=lambda: np.zeros(2, np.uint32))
    """That round's random key. It comes from the run's own generator, which its checkpoints hold."""

    @functools.cached_property
    def cache(self) -> Cache[Any]:
        return Cache(self.round.on_tensors, _ADVICE)

    @property
    def round(self) -> Round:
        assert self.member.round is not None
        return self.member.round

    def fits(self, ensemble: Ensemble) -> bool:
        """Whether the ensemble's program still does this run's round."""
        assert self.call is not None
        return self.call.key() == ensemble.key and not ensemble.outdated_by(self.member.number)

    def go_on(self) -> None:
        """Runs the agent until it asks for a round or yields a `Progress`."""
        with self.turn():
            self.has_ended = self.job_run.run.advance_as_member()
            if self.member.waiting is not None:
                self.call = PlainCall(self.round.on_tensors, tuple(self.member.waiting), {})
                self.key = draw_key(self.job_run.generator)

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """A context for this run's own work. An error in it ends this run, and no other."""
        try:
            with as_run_failures(), self.job_run.turn():
                yield
        except RUN_FAILURES as error:
            self.error = error
            self.member.stop_waiting()
            self.member.leave()


class Cohort:
    """The runs that one worker trains together. They are known by their members' numbers."""

    def __init__(self, shows_progress: bool) -> None:
        self._seats: dict[int, _Seat] = {}
        self._shows_progress = shows_progress

    def add(self, job_run: JobRun, member: Member) -> None:
        """Takes a run whose folder is open."""
        self._seats[member.number] = _Seat(job_run, member)

    def drop(self, numbers: list[int]) -> None:
        """Stops training these runs, and gives them their state back."""
        for number in numbers:
            if seat := self._seats.pop(number, None):
                seat.member.leave()

    def advance(self, fraction: float) -> dict[int, Evaluation | Exception]:
        """Trains each run up to this fraction of its steps, and evaluates it. A run that fails is dropped."""
        seats = list(self._seats.values())
        interrupts = Interrupts()
        with interrupts if any(seat.job_run.job.resumable for seat in seats) else contextlib.nullcontext():
            try:
                self._train(seats, fraction, interrupts)
            except BaseException:
                for seat in seats:
                    seat.job_run.abandon()
                    seat.member.stop_waiting()
                raise
            for seat in seats:
                if seat.error is None and (fraction >= 1 or interrupts.pending):
                    with seat.turn():
                        seat.member.leave()
                        seat.job_run.run.save()
        if interrupts.pending:
            raise Interrupted(interrupts.pending)
        outcomes: dict[int, Evaluation | Exception] = {}
        for seat in seats:
            if seat.error is None:
                with seat.turn():
                    outcomes[seat.member.number] = seat.job_run.evaluate(fraction)
        failed = {seat.member.number: seat.error for seat in seats if seat.error}
        self.drop(list(failed))
        return outcomes | failed

    def _train(self, seats: list[_Seat], fraction: float, interrupts: Interrupts) -> None:
        runs = [seat.job_run.run for seat in seats]
        bar = ProgressBar(sum(run.total_steps for run in runs), sum(run.progress.step for run in runs))
        while True:
            # After Ctrl-C, each run goes on only to its next Progress, where it can be saved.
            until = 0 if interrupts.pending else fraction
            asking = [seat for seat in seats if self._ask(seat, seat.job_run.step_at(until))]
            if not asking:
                break
            going_on = _by_ensemble(asking)
            for seat in set(seats).difference(asking):
                if seat.member.ensemble in going_on:  # It has got there ahead of the others.
                    seat.member.leave()
            self._form_ensembles(asking)
            for ensemble, together in _by_ensemble(asking).items():
                self._play(ensemble, together)
            if self._shows_progress:
                returns = [run.log.latest_return for run in runs if run.log.latest_return is not None]
                steps = sum(run.progress.step for run in runs)
                bar.update(steps, fmean(returns) if returns else None, None, clock.totals()["compile"])
        if self._shows_progress:
            bar.close()

    def _ask(self, seat: _Seat, until: float) -> bool:
        """Runs the agent until it asks for a round. Returns False if it has ended, failed or reached `until`."""
        run, member = seat.job_run.run, seat.member
        while member.waiting is None and seat.error is None and not seat.has_ended and run.progress.step < until:
            seat.go_on()
        return member.waiting is not None

    def _form_ensembles(self, seats: list[_Seat]) -> None:
        """Sees to it that each seat is in an ensemble whose program still fits its round."""
        for ensemble, together in _by_ensemble(seats).items():
            with _failing_together(together):
                ensemble.refuse_unseen_changes(seat.member.number for seat in together)
                if not all(seat.fits(ensemble) for seat in together):
                    for seat in together:
                        seat.member.leave()
        alike: dict[Hashable, list[_Seat]] = defaultdict(list)
        for seat in seats:
            if seat.member.ensemble is None and seat.error is None:
                alike[_shapes_and_counts(seat)].append(seat)
        waiting = list(alike.values())
        while waiting:
            together = waiting.pop()
            calls = {seat.member.number: seat.call for seat in together if seat.call}
            with _failing_together(together), _booked(together):
                try:
                    ensemble = Ensemble(calls, together[0].cache)
                except MembersDifferError as error:  # as when one has a weight of 0, which takes a term away
                    waiting.append([seat for seat in together if seat.member.number in error.members])
                    waiting.append([seat for seat in together if seat.member.number not in error.members])
                    continue
                for seat in together:
                    seat.member.ensemble = ensemble

    def _play(self, ensemble: Ensemble, seats: list[_Seat]) -> None:
        by_number = {seat.member.number: seat for seat in seats}
        rows = [by_number.get(number, seats[0]) for number in ensemble.members]  # those that have left play nothing
        with _failing_together(seats):
            with _booked(seats):
                inputs = zip(*(seat.call.tensors for seat in rows if seat.call), strict=True)
                outputs, errors = ensemble.run(list(map(torch.stack, inputs)), np.stack([x.key for x in rows]), call=0)
            (names, numbers), _ = trees.unflatten(ensemble.model.spec, outputs)
            measured = dict(zip(ensemble.members, numbers.tolist(), strict=True))
            for number, seat in by_number.items():
                seat.member.outcome = errors.get(number) or as_metrics(names, measured[number])
                seat.go_on()


def _by_ensemble(seats: list[_Seat]) -> dict[Ensemble, list[_Seat]]:
    groups = defaultdict(list)
    for seat in seats:
        if seat.member.ensemble is not None:
            groups[seat.member.ensemble].append(seat)
    return groups


def _shapes_and_counts(seat: _Seat) -> Hashable:
    """What runs must share to be recorded together: their arguments' forms, and all options but floats."""
    settings = seat.job_run.run.settings
    options = settings.values | {"seed": None}
    assert seat.call is not None
    return seat.call.key(), repr([value for value in options.values() if not isinstance(value, float)])


@contextlib.contextmanager
def _failing_together(seats: list[_Seat]) -> Iterator[None]:
    """A context for work on behalf of these runs, whose error is that of each."""
    try:
        with as_run_failures(), capacity.out_of_memory_as(RunError, "Lower --vmap."):
            yield
    except RUN_FAILURES as error:
        for seat in seats:
            seat.member.ensemble = None  # Its state may be lost.
            with seat.turn():
                raise error


@contextlib.contextmanager
def _booked(seats: list[_Seat]) -> Iterator[None]:
    """Adds the time of a block to that of each run, since each has waited for all of it."""
    compiling, started = clock.totals()["compile"], time.perf_counter()
    yield
    compiling = clock.totals()["compile"] - compiling
    spent = {"compile": compiling, "learn": time.perf_counter() - started - compiling}
    for seat in seats:
        seat.job_run.run.book(spent)
