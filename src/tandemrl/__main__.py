"""`python -m tandemrl`."""

from tandemrl.experiments.cli.main import main

if __name__ == "__main__":
    main()
