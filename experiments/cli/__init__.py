"""The `tandemrl` command: its parser, and one file for each subcommand."""
