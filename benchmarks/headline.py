"""The README's figures. Each time stands beside what the run achieved, so that the table is fair on its own."""

from collections.abc import Callable

from cases import CARTPOLE, JIT, PENDULUM, PLAIN, STEPPING
from guide_tables import default_search
from pages import Origins, number, paragraphs, table
from records import Entry, Records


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
    """The table of tandemrl beside its peers."""
    # Each row has its title, its table and env, and how to describe a side.
    work: list[tuple[str, str, str, Callable[[Entry], str]]] = [
        ("DQN on CartPole: CleanRL's 500,000 steps", "dqn", CARTPOLE, time_and_return),
        ("SAC on Pendulum: 8,000 steps, 256-256 network", "sac", PENDULUM, time_and_return),
        ("Launch to a solved CartPole, each with its own settings", "solved", CARTPOLE, time_and_seeds),
        ("Launch to a solved Pendulum, each with its own settings", "solved", PENDULUM, time_and_seeds),
        ("CartPole steps a second: 1,024 envs, no policy, compiling left out", "envs", CARTPOLE, rate),
    ]
    collecting = records.one("throughput", env=CARTPOLE, policy="no policy", envs="1024")
    shown = [collecting, *(entry for _, name, env_id, _ in work for entry in records.find(name, env=env_id))]
    origins = Origins(shown)
    our_labels = {JIT: "", PLAIN: "Without `--jit`: ", STEPPING: "Inside JAX: "}

    rows = []
    for title, name, env_id, describe in work:
        ours = []
        peers = []
        for entry in records.find(name, env=env_id):
            side = entry.row["side"]
            text = describe(entry) + origins.mark(entry)
            if side in our_labels:
                ours.append(our_labels[side] + text)
            elif not side.startswith("tandemrl"):  # Runs with a warm cache are left out.
                peers.append(f"{side}: {text}")
        if name == "envs":
            for side, label in (("fused", "Collected as tensors"), ("step", "Stepped from Python")):
                millions = number(collecting.figures[side]["rate"] / 1e3)
                ours.append(f"{label}: {millions} million{origins.mark(collecting)}")
        rows.append([title, "<br>".join(ours), "<br>".join(peers)])
    return paragraphs(table(["Work", "tandemrl", "Peers"], rows), origins.note())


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
