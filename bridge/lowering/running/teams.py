"""Shares the members of a population out among runners: one for all those that do the same work."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tandemrl.bridge.lowering.running import locks
from tandemrl.bridge.lowering.running.function import Library
from tandemrl.bridge.lowering.running.lowered import Lowered
from tandemrl.bridge.lowering.running.runner import Runner


class Block(NamedTuple):
    """Some rows for one member to play. The inputs and the keys have a leading axis of rows."""

    lowered: Lowered
    inputs: list[Tensor]
    keys: Tensor


def teams(members: Sequence[Lowered]) -> list[list[int]]:
    """The places among `members` of each team."""
    if members[0].runner is not None and all(member.runner is members[0].runner for member in members):
        return [list(range(len(members)))]
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place, member in enumerate(members):
        places[member.work.outline, member.device].append(place)
    return list(places.values())


def form_team(members: Sequence[Lowered], library: Library, looped: bool) -> None:
    """Gives the members one runner, unless they have one. That goes on serving them when others have left."""
    if members[0].runner is None or any(member.runner is not members[0].runner for member in members):
        with locks.calling():
            runner = Runner(members, library.programs, looped=looped, keyed=True)
        for member in members:
            member.runner = runner


def play(members: Sequence[Lowered], inputs: Sequence[Tensor], keys: Tensor) -> list[Tensor]:
    """Runs some members of one team. See `Runner.run_members`."""
    with locks.running({member.schedule for member in members}):
        return members[0].runner.run_members(members, inputs, keys)


def play_blocks(blocks: Sequence[Block], library: Library) -> list[list[Tensor] | Exception]:
    """Plays each member's block. Returns its graph's outputs, or the error that its team has met."""
    results: dict[int, list[Tensor] | Exception] = {}
    for team in teams([block.lowered for block in blocks]):
        try:
            form_team([blocks[place].lowered for place in team], library, looped=True)
            for rows in {len(blocks[place].keys) for place in team}:
                places = [place for place in team if len(blocks[place].keys) == rows]
                members, inputs, keys = zip(*(blocks[place] for place in places), strict=True)
                outputs = play(members, list(map(torch.stack, zip(*inputs, strict=True))), torch.stack(keys))
                if len(places) > 1:  # Otherwise each member would wait for the device by itself.
                    outputs = [output.cpu() for output in outputs]
                by_member = zip(*(output.unbind() for output in outputs), strict=True)
                results |= zip(places, map(list, by_member), strict=True)
        except Exception as error:
            results = dict.fromkeys(team, error) | results
    return [results[place] for place in range(len(blocks))]
