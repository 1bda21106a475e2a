"""`python -m tandemrl`."""

from tandemrl.experiments.cli import main

if __name__ == "__main__":
    main()
