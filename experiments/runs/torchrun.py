"""Joining the processes that torchrun has started into one data-parallel run."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace

from tandemrl._errors import InputError
from tandemrl.experiments.config.gpus import visible_gpus
from tandemrl.experiments.config.settings import Settings


def rank() -> int:
    """This process's number among torchrun's. It is 0 without torchrun."""
    return int(os.environ["RANK"]) if "LOCAL_RANK" in os.environ else 0


def world_size() -> int:
    """How many processes torchrun has started. It is 1 without torchrun."""
    return int(os.environ["WORLD_SIZE"]) if "LOCAL_RANK" in os.environ else 1


def refuse(what: str) -> None:
    """Raises under torchrun, naming `what` as the thing that cannot run there."""
    if world_size() > 1:
        raise InputError(f"{what} cannot run under torchrun, which trains one agent on one seed. Use --jobs instead.")


@contextlib.contextmanager
def joined(settings: Settings) -> Iterator[Settings]:
    """Joins torchrun's process group, if there is one, and gives this rank's settings.

    It confines the process to one GPU, so it must come before torch or JAX is imported.
    """
    if world_size() == 1:
        yield settings
        return
    settings = _for_this_rank(settings)
    has_gpu = settings.run.any_gpu and _claim_gpu()

    import torch
    import torch.distributed as dist

    from tandemrl.agents import ranks

    dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu and torch.cuda.is_available() else "gloo")
    ranks.rank = rank()
    ranks.size = world_size()
    try:
        yield settings
    finally:
        ranks.rank = 0
        ranks.size = 1
        dist.destroy_process_group()


def _for_this_rank(settings: Settings) -> Settings:
    if settings.jit:
        raise InputError(
            "--jit cannot be combined with torchrun: a compiled update cannot average its gradients by "
            "torch.distributed. Add --no-jit. The rollouts stay compiled."
        )
    options = settings.run
    if options.device == "cuda:0":  # as a saved run has it, since each rank sees only its own GPU
        options = replace(options, device="cuda")
    if options.device not in (None, "cpu", "cuda"):
        raise InputError(f"Under torchrun each rank takes a GPU of its own, so leave out --device {options.device}.")
    if rank() > 0:
        options = replace(options, track=False, tensorboard=False, capture_video=False, save_model=False)
    return replace(settings, run=options)


def _claim_gpu() -> bool:
    """Hides every GPU but this rank's own. Returns whether there is one."""
    gpus = visible_gpus()
    if not gpus:
        return False
    local_rank = int(os.environ["LOCAL_RANK"])
    if local_rank >= len(gpus):
        raise InputError(f"This machine has {len(gpus)} GPUs, too few for its ranks. Lower --nproc-per-node.")
    os.environ["CUDA_VISIBLE_DEVICES"] = gpus[local_rank]
    return True
