"""The `tandemrl` command: its parser, and one file for each subcommand."""

from tandemrl.experiments.cli.dispatch import main as main
