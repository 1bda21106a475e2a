"""`resume` for the runs of `train --seeds --vmap`, which go on as members, and so as if they had never stopped."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from tandemrl._errors import InputError
from tandemrl.experiments.config.resume_options import ResumeOptions
from tandemrl.experiments.runs.output import quietly
from tandemrl.experiments.runs.result import Result
from tandemrl.experiments.runs.user_callback import UserCallback
from tandemrl.experiments.storage import run_folder, seeds_file
from tandemrl.experiments.workers import seeds


def members_in(folder: Path) -> tuple[Path, seeds.SeedOptions] | None:
    """The parent folder and the seeds to resume, if `folder` is that of a population or of one of its members."""
    if planned := seeds_file.read(folder):
        return folder, seeds.SeedOptions(seeds=planned.seeds, vmap=planned.vmap, jobs=planned.jobs)
    planned = seeds_file.read(folder.parent)
    for seed in planned.seeds if planned and (folder / run_folder.CONFIG).exists() else ():
        if seeds_file.folder_of(folder.parent, seed) == folder:
            return folder.parent, seeds.SeedOptions(seeds=(seed,), vmap=1)
    return None


def resume_members(
    parent: Path, members: seeds.SeedOptions, options: ResumeOptions, callback: UserCallback | None, policies: bool
) -> list[Callable[[], Result]]:
    """Trains what is left of each seed. One that has no folder yet starts with the options of one that has.

    Returns:
        With `policies`, for each seed a function that gives its result.
    """
    from tandemrl.experiments.runs.loading import result_of_finished  # noqa: PLC0415
    from tandemrl.experiments.runs.resuming import reopened  # noqa: PLC0415

    folders = {seed: seeds_file.folder_of(parent, seed) for seed in members.seeds or ()}
    begun = {seed: folder for seed, folder in folders.items() if (folder / run_folder.CONFIG).exists()}
    if not begun:
        raise InputError(f"No run in {parent} has begun. Give its `tandemrl train` command again.")
    if callback is not None:
        members = replace(members, jobs=None)
    with contextlib.ExitStack() as locks:
        saved = {seed: locks.enter_context(reopened(folder, options)) for seed, folder in begun.items()}
        model = next(filter(None, saved.values()), None)
        model = model or options.applied_to(run_folder.read_settings(next(iter(begun.values())), options.trust_code))
        left = {seed: saved.get(seed, model) for seed in folders}
        jobs = [
            replace(seeds.job_for(settings, seed, parent, members, policies), resumes=seed in begun, callback=callback)
            for seed, settings in left.items()
            if settings is not None
        ]
        with quietly(options.quiet):
            loaders = iter(seeds.run_jobs(jobs, members, command=None) if jobs else [])
    if not policies:
        return []

    def finished(folder: Path) -> Callable[[], Result]:
        return lambda: result_of_finished(folder, options.device, options.trust_code)

    return [next(loaders) if left[seed] else finished(folder) for seed, folder in folders.items()]
