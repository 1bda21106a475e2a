"""Time `jit` on recurrent updates over short and long sequences, record the times, and rewrite docs/jit.md."""

import argparse
import os
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from measure import origin
from records import RESULTS, Entry, Records, from_runs, spread
from tables import publish
from torch import Tensor, nn

import tandemrl

LENGTHS = (8, 256)
BATCH_SIZE = 16
FEATURES = 16
HIDDEN_SIZE = 64
LATER_CALLS = 10
"""Calls 3 to 12 are timed. The second is an audit, which records the function again."""


class ScannedCell(nn.Module):
    """A GRU cell under `scan`, which is called like a layer."""

    def __init__(self, features: int, hidden_size: int) -> None:
        super().__init__()
        self.cell = nn.GRUCell(features, hidden_size)

    def step(self, hidden: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.cell(x, hidden)
        return hidden, hidden

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        last, outputs = tandemrl.scan(self.step, x.new_zeros(x.shape[1], self.cell.hidden_size), x)
        return outputs, last


NETWORKS = {"`scan` of `nn.GRUCell`": ScannedCell, "`nn.GRU`": nn.GRU, "`nn.LSTM`": nn.LSTM}


def make_update(network: str) -> Callable[[Tensor], Tensor]:
    """A forward pass, a backward pass and a step of Adam, on new weights that are always the same."""
    torch.manual_seed(0)
    net = NETWORKS[network](FEATURES, HIDDEN_SIZE)
    optimizer = torch.optim.Adam(net.parameters())

    def update(x: Tensor) -> Tensor:
        loss = (net(x)[0] - 0.5).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return update


def seconds(call: Callable[[], object]) -> float:
    """How long one call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(network: str, steps: int) -> dict[str, float]:
    """The seconds of a new function's first call, and the milliseconds of a later one and of an eager one."""
    compiled, eager = tandemrl.jit(make_update(network)), make_update(network)
    x = torch.randn(steps, BATCH_SIZE, FEATURES)
    times = {"first": seconds(partial(compiled, x))}
    for name, update in {"later": compiled, "eager": eager}.items():
        update(x)
        times[name] = 1000 * median(seconds(partial(update, x)) for _ in range(LATER_CALLS))
    return times


def compare(network: str, rounds: int) -> list[Entry]:
    """A network's row for each length. The lengths take turns, so a busy spell slows them alike."""
    measured_with = origin("cpu", ("torch", "jax"))
    runs: dict[int, list[dict[str, float]]] = {steps: [] for steps in LENGTHS}
    for _ in range(rounds):
        for steps in LENGTHS:
            runs[steps].append(measure(network, steps))
    entries = []
    for steps, times in runs.items():
        figures = {name: spread([run[name] for run in times]) for name in times[0]}
        row = {"network": network, "steps": str(steps)}
        entries.append(from_runs("recurrence", row, figures, [run | measured_with for run in times]))
    return entries


def describe(entry: Entry) -> str:
    """An entry's line in the terminal."""
    first, later, eager = (entry.figures[name]["median"] for name in ("first", "later", "eager"))
    return (
        f"{entry.row['network']:<24}{entry.row['steps']:>4} steps: first call {first:5.2f} s, "
        f"later {later:6.2f} ms, eager {eager:6.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="how often each function is compiled")
    parser.add_argument("--out", type=Path, metavar="DIR", help="put the records here, and leave the manual alone")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    torch.set_num_threads(1)  # More do not speed up a network this small, and on a busy machine they slow it greatly.
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    measure(next(iter(NETWORKS)), 3)  # A process's first program also pays for imports and for starting JAX.

    folder = args.out or RESULTS
    folder.mkdir(parents=True, exist_ok=True)
    records = Records(folder)
    for network in NETWORKS:
        entries = compare(network, args.rounds)
        print(*map(describe, entries), sep="\n", flush=True)
        records.put(entries)
    if not args.out:
        publish(records)


if __name__ == "__main__":
    main()
