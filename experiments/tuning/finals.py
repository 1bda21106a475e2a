"""The end of a study. The search's best score is the luckiest of many, so new seeds pick and score the winner."""

import math
import shutil
from collections import Counter
from statistics import fmean, stdev
from typing import Any

import tomli_w

from tandemrl._errors import RunError
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.storage import atomic, run_folder, study_folder, versioned
from tandemrl.experiments.tuning.trials import Ledger, Plan, curve_of, state_of
from tandemrl.experiments.tuning.space import applied
from tandemrl.experiments.workers.whole_runs import run_jobs
from tandemrl.experiments.workers.pool import Pool
from tandemrl.experiments.workers.trainer import Job, Outcome

_PINNED = "env_id", "env_kwargs", "eval_env_kwargs", "eval_episodes"


def conclude(ledger: Ledger, pool: Pool) -> dict[str, Any]:
    """Writes best.toml and study.json, and returns what the latter holds."""
    plan = ledger.plan
    ranked = sorted(ledger.trials("COMPLETE"), key=lambda trial: -(trial.value or 0))
    if not ranked:
        notes = [trial.user_attrs.get("note") for trial in ledger.trials("FAIL")]
        raise RunError("No trial ran to its end." + (f" The last failure: {notes[-1]}" if notes else ""))
    distinct = {repr(trial.user_attrs["options"]): trial for trial in reversed(ranked)}
    numbers = {trial.number for trial in distinct.values()}
    finalists = [trial for trial in ranked if trial.number in numbers][: plan.options.finalists]

    contest: dict[int, list[Job]] = {trial.number: [] for trial in finalists}
    if len(finalists) > 1:
        print(f"Choosing among trials {', '.join(map(str, contest))} on new seeds", flush=True)
        contest = {t.number: plan.jobs(study_folder.FINALISTS, t.number, t.user_attrs["options"]) for t in finalists}
        _train(plan, pool, [job for jobs in contest.values() for job in jobs])
    scores = {number: [_score(plan, job) for job in jobs] for number, jobs in contest.items()}
    winner = max(finalists, key=lambda trial: _standing(scores[trial.number]))

    print(f"Scoring trial {winner.number} on held-out seeds", flush=True)
    jobs = plan.jobs(study_folder.HELD_OUT, winner.number, winner.user_attrs["options"], showcase=True)
    _train(plan, pool, jobs)
    held_out = {job.settings.values["seed"]: _score(plan, job) for job in jobs}
    finished = {seed: score for seed, score in held_out.items() if score is not None}
    whole = len(finished) == len(held_out)  # A mean without the seeds that failed would flatter.
    summary = {
        "metric": plan.options.metric,
        "score": fmean(finished.values()) if whole else None,
        "std": stdev(finished.values()) if whole and len(finished) > 1 else None,
        "search_score": winner.value,
        "winner": winner.number,
        "best": winner.user_attrs["options"],
        "finalists": [{"trial": t.number, "search_score": t.value, "scores": scores[t.number]} for t in finalists],
        "finalist_seeds": plan.seeds(study_folder.FINALISTS) if len(finalists) > 1 else [],
        "held_out": [{"seed": seed, "score": score} for seed, score in held_out.items()],
        "model": max(finished, key=lambda seed: finished[seed], default=None),
        **_work(ledger),
        "mlflow_run_id": None,
    }
    atomic.write_text(plan.folder / study_folder.BEST, tomli_w.dumps(best_config(jobs[0].settings)))
    versioned.write_json(plan.folder / study_folder.SUMMARY, summary)
    return summary


def best_config(settings: Settings) -> dict[str, Any]:
    """Every value that shapes the run, and none that belongs to this machine."""
    record = settings.record()
    return {"agent": record["agent"], "preset": "none"} | {name: record[name] for name in (*_PINNED, *settings.values)}


def _standing(scores: list[float | None]) -> tuple[int, float]:
    finished = [score for score in scores if score is not None]
    return len(finished), fmean(finished) if finished else -math.inf


def _train(plan: Plan, pool: Pool, jobs: list[Job]) -> None:
    """Those that an earlier command finished are kept."""

    def ended(job: Job, outcome: Outcome | Exception) -> None:
        if isinstance(outcome, Exception):
            print(f"{job.folder.relative_to(plan.folder)} failed: {outcome}", flush=True)
        else:
            versioned.amend_json(job.folder / run_folder.RESULT, evaluations=outcome.evaluations)

    pending = [job for job in jobs if _score(plan, job) is None]
    for job in pending:
        shutil.rmtree(job.folder, ignore_errors=True)
    run_jobs(pool, pending, ended, shares=plan.options.shares() if plan.options.metric == "auc" else [1])


def _score(plan: Plan, job: Job) -> float | None:
    result = versioned.read_json(job.folder / run_folder.RESULT) or {}
    return plan.options.objective(result["evaluations"]) if "evaluations" in result else None


def _work(ledger: Ledger) -> dict[str, Any]:
    """The search's steps, and those that its pruned trials were spared."""
    steps = saved = 0
    ended = ledger.trials("COMPLETE", "PRUNED", "FAIL")
    for trial in ended:
        runs, reached = len(trial.user_attrs["seeds"]), max((step for step, _ in curve_of(trial)), default=0)
        steps += runs * reached
        if state_of(trial) == "PRUNED":
            total = applied(ledger.plan.base, trial.user_attrs["options"], 0).values["total_timesteps"]
            saved += runs * max(total - reached, 0)
    states = Counter(state_of(trial).lower() for trial in [*ended, *ledger.trials("LOST")])
    return {"trials": len(ended), "states": dict(states), "steps": steps, "steps_saved": saved}
