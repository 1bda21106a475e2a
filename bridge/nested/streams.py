"""Which rows of a replay memory are consecutive steps of one env.

Rollouts that follow one another make a *stream*. Each row is tagged with its stream's width, which is the number of
envs, and with its stream's number. So an env's next step lies one width further on, if that row has the same tag.
"""

from collections.abc import Callable, Iterable, Mapping

import torch
from torch import Tensor

from tandemrl.bridge.lowering.capture import nesting
from tandemrl.bridge.nested.ring import Key, Reader, Ring

Take = Callable[[Key], Tensor]
"""Gives one entry of some transitions."""

ENDS = "terminated", "truncated"
_SAME = 1e-4  # An env may compute one observation twice, with other rounding.


def follow(ring: Ring, rows: Mapping[Key, Tensor], width: int, compare: bool) -> None:
    """Sets the tag for rows that are about to be added. Those of another width begin a new stream.

    Args:
        compare: Whether rows of the same width do so too, if they do not start where the latest rows ended.
    """
    compare &= width < ring.capacity and _can_compare(ring.columns)
    is_plain = nesting.current() is None
    if is_plain and ring.width == width and not compare:
        return
    begins = ring.tag[0] != width
    if compare and (ring.added or not is_plain):
        begins = begins | _jumps(ring, rows, width)
    ring.tag.copy_(torch.stack([torch.full_like(ring.tag[0], width), ring.tag[1] + begins]))
    if is_plain:
        ring.width = width


def with_cuts(rows: dict[Key, Tensor]) -> dict[Key, Tensor]:
    """One env's steps, also truncated where the next starts elsewhere, as a data set's episodes may be end to end.

    If most steps do, their observations tell nothing.
    """
    if not _can_compare(rows):
        return rows
    flags = rows["truncated"]
    goes_on = ~(flags.bool() | rows["terminated"].bool()).flatten()[:-1]
    cuts = goes_on & _moved(rows, lambda key: rows[key][:-1], lambda key: rows[key][1:], axes=1)
    cuts = torch.cat([cuts & (2 * cuts.sum() < goes_on.sum()), cuts.new_zeros(1)])
    return rows | {"truncated": flags.masked_fill(cuts.view(flags.shape), 1)}


def ahead(reader: Reader, slots: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    """The slots that lie so many steps after these, and whether each really holds that later step of the same env."""
    width = reader.tags(slots, 0).long().clamp(1, reader.capacity)
    distance = steps * width
    is_added = distance <= reader.newer_than(slots)
    later = slots + distance * is_added
    later = later - reader.capacity * (later >= reader.capacity)
    return later, is_added & (reader.tags(later.flatten(), 1).view(later.shape) == reader.tags(slots, 1))


def ended(sequences: Mapping[Key, Tensor]) -> Tensor:
    """For transitions of shape [sequences, steps], where the next step does not go on with the same episode."""
    flags = sequences["terminated"].bool() | sequences["truncated"].bool()
    if not _can_compare(sequences):
        return flags
    moved = _moved(sequences, lambda key: sequences[key][:, :-1], lambda key: sequences[key][:, 1:], axes=2)
    return flags | torch.cat([moved, torch.zeros_like(flags[:, :1])], 1)


def _jumps(ring: Ring, rows: Mapping[Key, Tensor], width: int) -> Tensor:
    """Whether an env's first new observation is not its last `next_obs`, although the one before was."""
    reader = ring.reader()
    slots = reader.slots_by_age(torch.arange(2 * width - 1, -1, -1, device=reader.device))

    def two_steps(key: Key) -> Tensor:
        return reader.take(key, slots).unflatten(0, (2, width))

    def steps_after(key: Key) -> Tensor:
        return torch.stack([reader.take(key, slots[width:]), rows[key][:width].to(reader.device)])

    goes_on = ~(two_steps("terminated").bool() | two_steps("truncated").bool()).view(2, width, -1)[..., 0]
    before, now = (goes_on & _moved(ring.columns, two_steps, steps_after, axes=2)).any(1).unbind()
    return now & ~before & goes_on[0].any()


def _moved(keys: Iterable[Key], step: Take, next_step: Take, axes: int) -> Tensor:
    """Where the next step's observation differs from this step's `next_obs`. The result has the leading axes."""
    differences = []
    for key, next_key in _observations(keys):
        left, found = step(next_key).float(), next_step(key).float()
        differences.append(((left - found).abs() > _SAME * (1 + left.abs())).unsqueeze(-1).flatten(axes).any(-1))
    return torch.stack(differences).any(0)


def _observations(keys: Iterable[Key]) -> list[tuple[Key, Key]]:
    """The key of each part of "obs", with that of the same part of "next_obs"."""
    paths = {(key,) if isinstance(key, str) else key: key for key in keys}
    pairs = ((key, paths.get(("next_obs", *path[1:]))) for path, key in paths.items() if path[0] == "obs")
    return [(key, next_key) for key, next_key in pairs if next_key is not None]


def _can_compare(entries: Mapping[Key, Tensor]) -> bool:
    pairs = _observations(entries)
    return bool(pairs) and entries.keys() >= set(ENDS) and all(entries[a].shape == entries[b].shape for a, b in pairs)
