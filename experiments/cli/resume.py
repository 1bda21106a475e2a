"""`tandemrl resume`."""

from pathlib import Path

from tandemrl.experiments import api
from tandemrl.experiments.cli.parser import Parser
from tandemrl.experiments.config.resume_options import RESUME_OPTIONS, ResumeOptions
from tandemrl.experiments.config.settings import convert
from tandemrl.experiments.runs import torchrun
from tandemrl.experiments.workers import resuming_seeds


def run(parser: Parser, arguments: list[str]) -> None:
    """Continue a run from its checkpoint, or extend a finished one."""
    parser.add_argument("run_dir", metavar="DIR", help="The run's folder, or that of the seeds of `train --vmap`.")
    parser.add_options("changes", RESUME_OPTIONS.values())
    flags = vars(parser.read(arguments))
    folder = Path(flags.pop("run_dir")).expanduser().absolute()
    options = ResumeOptions(**convert(flags, RESUME_OPTIONS))

    if members := resuming_seeds.members_in(folder):
        torchrun.refuse("A population")
        resuming_seeds.resume_members(*members, options, callback=None, policies=False)
        return

    from tandemrl.experiments.runs.resuming import reopened

    with reopened(folder, options, lock=torchrun.rank() == 0) as settings:
        if settings:
            api.run_command(settings, folder)
