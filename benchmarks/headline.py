"""The README's figures. Each time stands beside what the run achieved, so that the table is fair on its own."""

from collections.abc import Callable

from cases import CARTPOLE, JIT, PENDULUM, PLAIN, STEPPING
from guide_tables import default_search
from pages import Origins, number, paragraphs, table
from records import Entry, Records

_HEADER = ["Work", "tandemrl", "Peers"]
_OUR_LABELS = {JIT: "", PLAIN: "Without `--jit`: ", STEPPING: "Inside JAX: "}


def time_and_return(entry: Entry) -> str:
    """The whole process's seconds, and the final return."""
    return f"{number(entry.figures['wall']['median'])} s, return {number(entry.figures['return']['median'], 0)}"


def time_and_seeds(entry: Entry) -> str:
    """The seconds to a solved policy, how many seeds got there, and in how many env steps."""
    figures = entry.figures
    median = figures["seconds"]["median"]
    seconds = "never" if median is None else f"{number(median)} s"
    return f"{seconds}, {figures['solved']} of {figures['runs']} seeds, {number(figures['steps'], 0)} steps"


def rate(entry: Entry) -> str:
    """Env steps a second."""
    return f"{number(entry.figures['rate']['median'])} million"


def speed(records: Records) -> str:
    """The table of tandemrl's training runs beside its peers'."""
    # Each row has its title, its table and env, and how to describe a side.
    work: list[tuple[str, str, str, Callable[[Entry], str]]] = [
        ("DQN on CartPole: CleanRL's 500,000 steps", "dqn", CARTPOLE, time_and_return),
        ("SAC on Pendulum: 8,000 steps, 256-256 network", "sac", PENDULUM, time_and_return),
        ("Launch to a solved CartPole, each with its own settings", "solved", CARTPOLE, time_and_seeds),
        ("Launch to a solved Pendulum, each with its own settings", "solved", PENDULUM, time_and_seeds),
    ]
    origins = Origins(entry for _, name, env_id, _ in work for entry in records.find(name, env=env_id))
    rows = [
        [title, *map("<br>".join, _sides(records.find(name, env=env_id), describe, origins))]
        for title, name, env_id, describe in work
    ]
    return paragraphs(table(_HEADER, rows), origins.note())


def stepping(records: Records) -> str:
    """The table of env steps a second, by each way of getting them."""
    entries = records.find("envs", env=CARTPOLE)
    collecting = records.one("throughput", env=CARTPOLE, policy="no policy", envs="1024")
    origins = Origins([*entries, collecting])
    ours, peers = _sides(entries, rate, origins)
    for side, label in (("fused", "Collected as tensors"), ("step", "Stepped from Python")):
        ours.append(f"{label}: {number(collecting.figures[side]['rate'] / 1e3)} million{origins.mark(collecting)}")
    title = "CartPole steps a second: 1,024 envs, no policy, compiling left out"
    return paragraphs(table(_HEADER, [[title, "<br>".join(ours), "<br>".join(peers)]]), origins.note())


def _sides(entries: list[Entry], describe: Callable[[Entry], str], origins: Origins) -> tuple[list[str], list[str]]:
    """The lines of tandemrl's cell, and those of the peers'."""
    ours = []
    peers = []
    for entry in entries:
        side = entry.row["side"]
        text = describe(entry) + origins.mark(entry)
        if side in _OUR_LABELS:
            ours.append(_OUR_LABELS[side] + text)
        elif not side.startswith("tandemrl"):  # Runs with a warm cache are left out.
            peers.append(f"{side}: {text}")
    return ours, peers


def highlights(records: Records) -> str:
    """One sentence each on MinAtar and on tuning."""
    breakout = records.one("minatar-scores", part="pqn", game="Breakout").figures
    search = default_search(records).figures
    return (
        f"PQN's greedy policy scores {breakout['greedy']['mean']:.0f} on [MinAtar Breakout](docs/minatar.md#scores), "
        f"as the mean of {len(breakout['greedy']['seeds'])} seeds, after {breakout['minutes']:.1f} minutes on one "
        f"core.\nA [study of {search['trials']} DQN trials](docs/tuning.md#measured), with its winner scored on "
        f"held-out seeds, takes {search['minutes']:.1f} minutes on two."
    )
