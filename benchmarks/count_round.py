"""Compile one side's program for one round of `round_cases.py`, and print its counts as JSON. launches.py runs this."""

import copy
import json
import sys
import tempfile
import time
from functools import partial
from typing import Any

import h100
import jax
from round_cases import WORKS, Work

import tandemrl


def ours(work: Work) -> jax.stages.Compiled:
    """The program with which `tandemrl.train` plays this run's blocks of rounds."""
    with tempfile.TemporaryDirectory() as folder:
        options = work.options("cpu") | {"run_dir": f"{folder}/run"}
        return h100.first_program(partial(tandemrl.train, work.agent, work.env_id, **options))


def rejaxs(work: Work) -> jax.stages.Compiled:
    """The iterations that rejax's `train` repeats. Its products go to cuBLAS, as ours do."""
    import rejax

    algorithm = rejax.get_algo(work.agent).create(env=work.env_id, **copy.deepcopy(work.rejax))

    def play(state: Any) -> Any:
        return jax.lax.fori_loop(0, work.iterations, lambda _, state: algorithm.train_iteration(state), state)

    start, keys = algorithm.init_state, jax.random.PRNGKey(0)
    if work.members > 1:
        play, start, keys = jax.vmap(play), jax.vmap(start), jax.random.split(keys, work.members)
    leaves, tree = jax.tree.flatten(jax.eval_shape(start, keys))
    options = {"xla_gpu_enable_triton_gemm": False}
    return h100.compiled(lambda *leaves: jax.tree.leaves(play(tree.unflatten(leaves))), *leaves, options=options)


def counts(side: str, name: str) -> dict[str, Any]:
    """For one round. Ours lies in the loop over a block's rounds, whose one wait comes between two rounds."""
    start = time.process_time()
    program = {"tandemrl": ours, "rejax": rejaxs}[side](WORKS[name])
    seconds = time.process_time() - start
    launches, waits, loops = h100.count(program)
    if side == "tandemrl" and loops[-1].turns is None:
        waits, loops = waits - 1, loops[:-1]
    return {"launches": launches, "waits": waits, "loops": loops, "bytes": h100.peak_bytes(program), "seconds": seconds}


if __name__ == "__main__":
    print(json.dumps(counts(*sys.argv[1:])))
