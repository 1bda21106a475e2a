"""`python -m tandemrl`."""

from tandemrl.experiments.cli.dispatch import main

if __name__ == "__main__":
    main()
