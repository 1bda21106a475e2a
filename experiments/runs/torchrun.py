"""Joins the processes that torchrun has started into one run."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from tandemrl._errors import InputError
from tandemrl.experiments.config.settings import Settings
from tandemrl.experiments.workers.processes import visible_gpus


def world() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    return (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if "LOCAL_RANK" in os.environ else (0, 1)


def refuse(what: str) -> None:
    if world()[1] > 1:
        raise InputError(f"{what} cannot run under torchrun, which trains one agent on one seed. Use --jobs instead.")


@contextlib.contextmanager
def joined(settings: Settings) -> Iterator[Settings]:
    """Gives this rank's settings. Call it before torch or JAX has touched a GPU."""
    rank, size = world()
    if size == 1:
        yield settings
        return
    if settings.values.get("jit"):
        raise InputError(
            "--jit cannot be combined with torchrun: a compiled update cannot average its gradients by "
            "torch.distributed. Add --no-jit. The rollouts stay compiled."
        )
    if settings.run.device == "cuda:0":  # as a saved run has it, since each rank sees only its own GPU
        settings = replace(settings, run=replace(settings.run, device="cuda"))
    if settings.run.device not in (None, "cpu", "cuda"):
        raise InputError(
            f"Under torchrun each rank takes a GPU of its own, so leave out --device {settings.run.device}."
        )
    gpus, local = visible_gpus() if settings.run.any_gpu else [], int(os.environ["LOCAL_RANK"])
    if gpus and local >= len(gpus):
        raise InputError(f"This machine has {len(gpus)} GPUs, too few for its ranks. Lower --nproc-per-node.")
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[local]

    import torch
    import torch.distributed as dist

    from tandemrl.agents import ranks

    dist.init_process_group("cpu:gloo,cuda:nccl" if gpus and torch.cuda.is_available() else "gloo")
    ranks.rank, ranks.size = rank, size
    silent = dict.fromkeys(("track", "tensorboard", "capture_video", "save_model"), False)
    try:
        yield replace(settings, run=replace(settings.run, **silent)) if rank else settings  # type: ignore[arg-type]
    finally:
        ranks.rank, ranks.size = 0, 1
        dist.destroy_process_group()
