"""The end of a study. The search's best score is the luckiest of many, so new seeds pick and score the winner."""

import math
import shutil
from collections import Counter
from statistics import fmean, stdev

import tomli_w
from optuna.trial import FrozenTrial

from tandemrl._errors import RunError
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.runs.output import say
from tandemrl.experiments.storage import atomic, run_folder, study_folder, versioned
from tandemrl.experiments.tuning.console import StudySummary, print_progress
from tandemrl.experiments.tuning.settings import StudySettings
from tandemrl.experiments.tuning.space import Values, with_values
from tandemrl.experiments.tuning.trials import COUNTED, Trials, curve_of, state_of
from tandemrl.experiments.workers.jobs import Job, JobResult
from tandemrl.experiments.workers.pool import Pool
from tandemrl.experiments.workers.training_tasks import in_populations
from tandemrl.experiments.workers.whole_runs import WholeRun

_RUN_OPTIONS_IN_BEST = (
    *("env_id", "env_kwargs", "eval_env_id", "eval_env_kwargs", "frame_stack", "action_repeat", "randomize"),
    *("self_play", "opponent", "eval_episodes", "whole_rounds", "legacy_spaces", "shapes_only"),
)

SeedScores = list[float | None]
"""A trial's score on each seed of a stage, with None for a run that failed."""


def run_finals(trials: Trials, pool: Pool) -> StudySummary:
    """Picks the winner among the best trials and scores it. Writes best.toml and study.json, and returns the latter."""
    settings = trials.settings
    finalists = _finalists(trials)
    finalist_seeds = settings.seeds(study_folder.FINALISTS) if len(finalists) > 1 else []
    if finalist_seeds:
        say(f"Choosing among trials {', '.join(str(trial.number) for trial in finalists)} on new seeds")
    scores = _scores(settings, pool, study_folder.FINALISTS, finalists, finalist_seeds)
    winner = max(finalists, key=lambda trial: _standing(scores[trial.number]))

    say(f"Scoring trial {winner.number} on held-out seeds")
    held_out_seeds = settings.seeds(study_folder.HELD_OUT)
    held_out_scores = _scores(settings, pool, study_folder.HELD_OUT, [winner], held_out_seeds)[winner.number]
    held_out = dict(zip(held_out_seeds, held_out_scores, strict=True))
    finished = {seed: score for seed, score in held_out.items() if score is not None}
    none_failed = len(finished) == len(held_out)  # A mean without the seeds that failed would flatter.
    summary = {
        "metric": settings.options.metric,
        "score": fmean(finished.values()) if none_failed else None,
        "std": stdev(finished.values()) if none_failed and len(finished) > 1 else None,
        "search_score": winner.value,
        "winner": winner.number,
        "best": winner.user_attrs["options"],
        "finalists": [
            {"trial": trial.number, "search_score": trial.value, "scores": scores[trial.number]} for trial in finalists
        ],
        "finalist_seeds": finalist_seeds,
        "held_out": [{"seed": seed, "score": score} for seed, score in held_out.items()],
        "model": max(finished, key=lambda seed: finished[seed], default=None),
        **_search_totals(trials),
        "mlflow_run_id": None,
    }
    atomic.write_text(settings.folder / study_folder.BEST, tomli_w.dumps(_best_toml(best_run(settings, summary))))
    versioned.write_json(settings.folder / study_folder.SUMMARY, summary)
    return summary


def best_run(settings: StudySettings, summary: StudySummary) -> Settings:
    """The settings of the winner's first held-out run."""
    return with_values(settings.base, summary["best"], summary["held_out"][0]["seed"])


def train_keywords(best: Settings) -> Values:
    """The keywords for `train` that repeat this run: every value that shapes it, and none of this machine's."""
    of_run = {name: getattr(best.run, name) for name in _RUN_OPTIONS_IN_BEST}
    if best.run.init_from:
        of_run["init_from"] = best.run.init_from
    return {"preset": "none"} | of_run | best.values


def _best_toml(best: Settings) -> Values:
    record = best.record() | {"preset": "none"}
    return {name: record[name] for name in ("agent", *train_keywords(best))}


def _finalists(trials: Trials) -> list[FrozenTrial]:
    """The best complete trials, best first. Of several with the same options, only the best is one."""
    ranked = sorted(trials.in_state("COMPLETE"), key=lambda trial: -(trial.value or 0))
    if not ranked:
        notes = [trial.user_attrs.get("note") for trial in trials.in_state("FAIL")]
        raise RunError("No trial ran to its end." + (f" The last failure: {notes[-1]}" if notes else ""))
    by_options: dict[str, FrozenTrial] = {}
    for trial in ranked:
        by_options.setdefault(repr(trial.user_attrs["options"]), trial)
    return list(by_options.values())[: trials.settings.options.finalists]


def _standing(scores: SeedScores) -> tuple[int, float]:
    """What finalists are ranked by: first how many of their runs finished, and then the mean of those."""
    finished = [score for score in scores if score is not None]
    return len(finished), fmean(finished) if finished else -math.inf


def _scores(
    settings: StudySettings, pool: Pool, stage: str, entrants: list[FrozenTrial], seeds: list[int]
) -> dict[int, SeedScores]:
    """Trains each trial's options on `seeds`, and gives the scores by trial number. Runs that are done are kept."""

    def keep_evaluations(job: Job, result: JobResult) -> None:
        summaries = [evaluation.summary for evaluation in result.evaluations]
        versioned.amend_json(job.folder / run_folder.RESULT, evaluations=summaries)

    def print_failure(job: Job, error: Exception) -> None:
        print_progress(f"{job.folder.relative_to(settings.folder)} failed: {error}", settings, failed=True)

    def stored_score(job: Job) -> float | None:
        result = versioned.read_json(job.folder / run_folder.RESULT) or {}
        return settings.options.objective(result["evaluations"]) if "evaluations" in result else None

    jobs = {trial.number: settings.jobs(stage, trial.number, trial.user_attrs["options"], seeds) for trial in entrants}
    pending = [job for trial_jobs in jobs.values() for job in trial_jobs if stored_score(job) is None]
    for job in pending:
        shutil.rmtree(job.folder, ignore_errors=True)
    fractions = settings.options.fractions() if settings.options.metric == "auc" else [1.0]
    tasks = (WholeRun(job, keep_evaluations, print_failure, fractions=fractions) for job in pending)
    pool.run(in_populations(tasks, settings.options.vmap, pool))
    return {number: [stored_score(job) for job in trial_jobs] for number, trial_jobs in jobs.items()}


def _search_totals(trials: Trials) -> StudySummary:
    """The search's trials and steps, and the steps that its pruned trials were spared."""
    steps = 0
    steps_saved = 0
    counted = trials.in_state(*COUNTED)
    for trial in counted:
        runs = len(trial.user_attrs["seeds"])
        reached = max((step for step, _ in curve_of(trial)), default=0)
        steps += runs * reached
        if state_of(trial) == "PRUNED":
            planned = with_values(trials.settings.base, trial.user_attrs["options"], seed=0).total_steps
            steps_saved += runs * max(planned - reached, 0)
    states = Counter(state_of(trial).lower() for trial in [*counted, *trials.in_state("LOST")])
    return {"trials": len(counted), "states": dict(states), "steps": steps, "steps_saved": steps_saved}
