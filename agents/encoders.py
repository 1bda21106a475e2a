"""Encoders, which turn observations into flat features, and the choice of one for each observation space."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

import gymnasium
import jax
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from tandemrl._errors import InputError, counted, unknown
from tandemrl.agents.action_ranges import UNBOUNDED
from tandemrl.agents.legacy import guesses_frames, is_legacy
from tandemrl.agents.normalizers import ObservationNormalizer
from tandemrl.agents.observations import MASK, PRIVILEGED, Observation, has_part
from tandemrl.jaxenvs.spaces import space_bounds, space_structs
from tandemrl.jaxenvs.wrappers.frame_stack import frame_axes

_EncoderClass: TypeAlias = Callable[[gymnasium.Space], nn.Module]

_ATARI_CONVOLUTIONS = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # filters, kernel size, stride
_SMALLEST_ATARI_SIDE = 36  # those three convolutions leave one pixel of it
_SMALLEST_GREY_SIDE = 10  # an array of two axes that is narrower than this is more likely a stack of vectors


def encoder(
    space: gymnasium.Space,
    network: str | _EncoderClass | None = None,
    scale: bool = False,
    *,
    normalize: bool = False,
    standardized: bool = False,
    for_policy: bool = False,
    masked: bool = False,
) -> tuple[nn.Module, int]:
    """A module that maps observations to floats of shape [batch, features], and that number of features.

    Args:
        space: One env's observation space.
        network: The user's class, or its "module:Class", which is built as `Class(space)`. Without one, the space
            decides which encoder is built.
        scale: Whether the default encoder of a vector maps each bounded value to [-1, 1].
        normalize: Whether an `ObservationNormalizer` comes first. `normalizers.observe_all` keeps it up to date.
        standardized: Whether the caller has a normalizer of its own, so that floats arrive with other bounds.
        for_policy: Whether it is part of a policy, which must neither see nor need "privileged_state".
        masked: Whether the agent honours an "action_mask". Otherwise an env that has one is refused.
    """
    if has_part(space, MASK) and not masked:
        raise InputError(f'The env has an "{MASK}", which this agent would ignore.')
    layers: list[nn.Module] = []
    if for_policy and has_part(space, PRIVILEGED) and not is_legacy():
        space = _without_privileged(cast(spaces.Dict, space))
        layers.append(Visible(tuple(space.spaces)))
    if normalize:
        layers.append(ObservationNormalizer(space, enabled=True))
    if network is None:
        layers.append(_default_encoder(space, scale, normalize or standardized))
    else:
        layers.append(_users_encoder(space, network))
    module = nn.Sequential(*layers) if len(layers) > 1 else layers[0]

    with torch.no_grad():
        features = module.eval()(_two_blank_observations(space_structs(space)))
    if isinstance(features, Tensor) and features.ndim == 2 and features.is_floating_point():
        return module.train(), features.shape[1]
    found = type(features).__name__
    if isinstance(features, Tensor):
        found = f"{features.dtype} of shape {tuple(features.shape)}"
    raise InputError(
        f"The network {network} must return floats of shape [batch, features]; for a batch of 2 it gave {found}."
    )


def describe_encoder(module: nn.Module) -> str | None:
    """Which of the default encoders `module` has, in words, or `None` if it has none."""
    if isinstance(module, Joined):
        return "; ".join(
            f"{key}: {describe_encoder(part)}" for key, part in zip(module.keys, module.parts, strict=True)
        )
    if isinstance(module, Image):
        return module.description
    if isinstance(module, Vector | OneHot):
        return "vector" if isinstance(module, Vector) else "one-hot"
    return next(filter(None, map(describe_encoder, module.children())), None)


def _without_privileged(space: spaces.Dict) -> spaces.Dict:
    if not space.spaces.keys() - {PRIVILEGED}:
        raise InputError(f'The env observes nothing but "{PRIVILEGED}", which a policy does not see.')
    return spaces.Dict([(key, part) for key, part in space.spaces.items() if key != PRIVILEGED])


def _users_encoder(space: gymnasium.Space, network: str | _EncoderClass) -> nn.Module:
    module = (_import_class(network) if isinstance(network, str) else network)(space)
    if not isinstance(module, nn.Module):
        raise InputError(f"The network {network} must be an nn.Module, but it built a {type(module).__name__}.")
    return module


def _two_blank_observations(structs: jax.ShapeDtypeStruct | dict) -> Observation:
    if isinstance(structs, dict):
        return {name: _two_blank_observations(part) for name, part in structs.items()}
    return torch.from_numpy(np.zeros((2, *structs.shape), structs.dtype))


def _import_class(network: str) -> _EncoderClass:
    module_name, _, class_name = network.partition(":")
    if not module_name or not class_name:
        raise InputError(f'The network must be given as "module:Class", not {network!r}.')
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import the network {network!r}: {error}.") from None
    if not hasattr(module, class_name):
        classes = [name for name, value in vars(module).items() if isinstance(value, type)]
        raise unknown(f"class in {module_name}", class_name, classes)
    return getattr(module, class_name)


def _default_encoder(space: gymnasium.Space, scale: bool, standardized: bool) -> nn.Module:
    if isinstance(space, spaces.Dict):
        return Joined({name: _default_encoder(part, scale, standardized) for name, part in space.spaces.items()})
    if isinstance(space, spaces.Discrete):
        return OneHot(np.array([space.n]), np.array([space.start]))
    if isinstance(space, spaces.MultiDiscrete):
        return OneHot(space.nvec, space.start)
    if is_legacy():
        return _legacy_encoder(space, scale)

    shape = space.shape or ()
    low, high = space_bounds(space)
    lowest, highest = float(low.min(initial=0)), float(high.max(initial=0))
    is_bytes = space.dtype == np.uint8
    keeps_bounds = not (standardized and low.dtype.kind == "f")
    runs_to_255 = (lowest, highest) == (0, 255) and keeps_bounds
    brightest = max(highest, 1.0) if is_bytes or runs_to_255 else 1.0
    frame = shape[0 if guesses_frames() else frame_axes(space) :]
    if len(frame) >= 3 and _has_room(frame[-3:]):
        return Image(shape, brightest, _channels_come_first(frame[-3:]))
    is_pixels = is_bytes or (lowest, highest) in ((0, 1), (0, 255))
    is_film = frame != shape and min(frame, default=0) >= _SMALLEST_ATARI_SIDE
    if len(frame) == 2 and min(frame) >= _SMALLEST_GREY_SIDE and (is_pixels or is_film):
        return Image((1, *shape), brightest, channels_first=True)
    scaled = (scale and keeps_bounds) or (is_bytes and runs_to_255)
    return Vector(space if scaled and isinstance(space, spaces.Box) else None)


def _legacy_encoder(space: gymnasium.Space, scale: bool) -> nn.Module:
    """The encoder of an array under `--legacy-spaces`: only three axes make an image, and at most 4 channels lead."""
    shape = space.shape or ()
    if len(shape) == 3 and _has_room(shape):
        is_bytes = space.dtype == np.uint8 and np.max(getattr(space, "high", 1)) > 1
        return Image(shape, 255 if is_bytes else 1, channels_first=shape[0] <= 4 and shape[0] < min(shape[1:]))
    return Vector(space if scale and isinstance(space, spaces.Box) else None)


def _has_room(shape: Sequence[int]) -> bool:
    """Whether two of three axes have room for a 3×3 kernel."""
    return sorted(shape)[1] >= 3


def _channels_come_first(shape: Sequence[int]) -> bool:
    """Whether the first of three axes holds the channels, and not the last.

    An end that is the shortest axis, and at most 4 long, does. Failing that, the sides are the two nearest in length.
    """
    first, middle, last = shape
    if first <= 4 and first < min(middle, last):
        return True
    if last <= 4 and last < min(first, middle):
        return False
    return max(middle, last) / min(middle, last) < max(middle, first) / min(middle, first)


class Vector(nn.Module):
    """The encoder of a vector, which flattens it. Given a Box, it also maps each bounded value to [-1, 1]."""

    gain: Tensor | None
    shift: Tensor | None

    def __init__(self, box: spaces.Box | None) -> None:
        super().__init__()
        gain = None
        shift = None
        if box is not None:
            low = torch.tensor(box.low, dtype=torch.float32).flatten()
            high = torch.tensor(box.high, dtype=torch.float32).flatten()
            bounded = (low > -UNBOUNDED) & (high < UNBOUNDED) & (high > low)
            gain = torch.where(bounded, 2 / (high - low), 1.0)
            shift = torch.where(bounded, -(high + low) / (high - low), 0.0)
        self.register_buffer("gain", gain)
        self.register_buffer("shift", shift)

    def forward(self, obs: Tensor) -> Tensor:
        if obs.ndim != 2:
            obs = obs.unsqueeze(-1).flatten(1)  # the new axis lets a batch of scalars flatten too
        if self.gain is None or self.shift is None:
            return obs.float()
        return torch.addcmul(self.shift, obs.float(), self.gain)


class OneHot(nn.Module):
    """The encoder of discrete observations, with one feature for each value of each entry.

    An entry's first value, which stands for "empty" in grids, gets no feature.

    Args:
        counts: The number of values that each entry can take.
        starts: The first value of each entry.
    """

    values: Tensor
    """The value that turns each feature on, of shape [most values - 1, entries]."""

    def __init__(self, counts: np.ndarray, starts: np.ndarray) -> None:
        super().__init__()
        values = np.arange(1, max(2, counts.max()))[:, None] + starts.reshape(-1)
        self.register_buffer("values", torch.tensor(values, dtype=torch.int32))

    def forward(self, obs: Tensor) -> Tensor:
        entries = obs.unsqueeze(-1).flatten(1)
        return (entries.unsqueeze(1) == self.values).flatten(1).float()


class Image(nn.Module):
    """The encoder of an image: MinAtar's one convolution, or the Atari DQN's three for sides of 36 pixels or more.

    Args:
        shape: The image's three axes, after those of any stacked frames, which become further channels.
        brightest: What the values are divided by.
        channels_first: Whether the channels come before the height and the width, or after them.
    """

    def __init__(self, shape: Sequence[int], brightest: float, channels_first: bool) -> None:
        super().__init__()
        self.channels_first = channels_first
        self.gain = 1 / brightest
        sides = shape[-2:] if channels_first else shape[-3:-1]
        channels = math.prod(shape) // math.prod(sides)
        convolutions = _ATARI_CONVOLUTIONS if min(sides) >= _SMALLEST_ATARI_SIDE else [(16, min(3, *sides), 1)]
        self.description = (
            f"image of {sides[0]}x{sides[1]} with {counted(channels, 'channel')} "
            f"{'first' if channels_first else 'last'}, {counted(len(convolutions), 'convolution')}"
        )
        self.layers = nn.Sequential()
        for filters, kernel, stride in convolutions:
            self.layers.extend([nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()])
            channels = filters

    def forward(self, obs: Tensor) -> Tensor:
        obs = obs.float() * self.gain
        if self.channels_first:
            return self.layers(obs.unsqueeze(1) if obs.ndim == 3 else obs.flatten(1, -3)).flatten(1)
        if obs.ndim > 4:
            obs = obs.flatten(1, -4).movedim(1, 3).flatten(3)  # each pixel's frames, side by side
        return self.layers(obs.permute(0, 3, 1, 2)).permute(0, 2, 3, 1).flatten(1)  # neither permute moves memory


class Joined(nn.Module):
    """The encoder of a `Dict` observation, which puts the features of its parts side by side."""

    def __init__(self, parts: dict[str, nn.Module]) -> None:
        super().__init__()
        self.keys = tuple(parts)
        self.parts = nn.ModuleList(parts.values())

    def forward(self, obs: Mapping[str, Observation]) -> Tensor:
        return torch.cat([part(obs[key]) for key, part in zip(self.keys, self.parts, strict=True)], 1)


class Visible(nn.Module):
    """Passes on only these keys of a `Dict` observation."""

    def __init__(self, keys: tuple[str, ...]) -> None:
        super().__init__()
        self.keys = keys

    def forward(self, obs: Mapping[str, Observation]) -> dict[str, Observation]:
        return {key: obs[key] for key in self.keys}
