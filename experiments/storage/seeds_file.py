"""seeds.json, in the parent folder of `train --seeds --vmap`. It says which runs `resume` trains together."""

from pathlib import Path
from typing import NamedTuple

from tandemrl._errors import InputError
from tandemrl.experiments.storage import versioned

NAME = "seeds.json"


class Planned(NamedTuple):
    """The seeds that were asked for in a folder, and how they were last trained."""

    seeds: tuple[int, ...]
    vmap: int
    jobs: int | None


def folder_of(parent: Path, seed: int) -> Path:
    """A seed's run folder."""
    return parent / f"seed-{seed}"


def read(parent: Path) -> Planned | None:
    """The folder's plan, if it has one."""
    stored = versioned.read_json(parent / NAME)
    if stored is None:
        return None
    seeds, vmap, jobs = (stored.get(name) for name in Planned._fields)
    if not isinstance(seeds, list) or not all(type(number) is int for number in (*seeds, vmap, jobs or 1)):
        raise InputError(f"{parent / NAME} is damaged: its seeds, vmap and jobs must be whole numbers.")
    return Planned(tuple(seeds), stored["vmap"], jobs)


def add(parent: Path, planned: Planned) -> None:
    """Writes the plan, with any seeds that an earlier command has trained in this folder."""
    earlier = read(parent)
    seeds = dict.fromkeys((*(earlier.seeds if earlier else ()), *planned.seeds))
    parent.mkdir(parents=True, exist_ok=True)
    versioned.write_json(parent / NAME, planned._asdict() | {"seeds": list(seeds)})
