import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import Sampled
from torch import nn
from training import actions_for, finished

import tandemrl
from tandemrl.agents.encoders import describe_encoder
from tandemrl.agents.networks import ActionRange, encoder
from tandemrl.agents.normalizers import Moments

IMAGE = spaces.Box(0, 1, (10, 10, 4), bool)
GRID = spaces.MultiDiscrete([3, 3])


class Doubler(nn.Module):
    def __init__(self, space):
        super().__init__()
        self.layer = nn.Linear(space.shape[0], 2 * space.shape[0])

    def forward(self, obs):
        return self.layer(obs)


@pytest.mark.parametrize(
    ("space", "features"),
    [
        (spaces.Box(-1, 1, (2, 3)), 6),
        (IMAGE, 16 * 8 * 8),
        (spaces.Box(0, 255, (4, 84, 84), np.uint8), 64 * 7 * 7),
        (spaces.Discrete(5, start=2), 4),
        (spaces.Dict(image=IMAGE, grid=GRID), 16 * 8 * 8 + 4),
    ],
    ids=["vector", "grid", "Atari", "Discrete", "Dict"],
)
def test_the_space_chooses_the_encoder(space, features):
    assert encoder(space)[1] == features


@pytest.mark.parametrize(
    ("shape", "read_as"),
    [
        ((4, 48, 48, 3), "48x48 with 12 channels last"),
        ((4, 3, 48, 40), "48x40 with 12 channels first"),
        ((2, 2, 10, 10, 7), "10x10 with 28 channels last"),
        ((48, 40), "48x40 with 1 channel"),
        ((12, 48, 48), "48x48 with 12 channels first"),
        ((64, 8, 8), "8x8 with 64 channels first"),
        ((8, 8, 119), "8x8 with 119 channels last"),
        ((10, 10, 10), "10x10 with 10 channels last"),
        ((6, 7, 17), "6x7 with 17 channels last"),
        ((10, 5, 4), "10x5 with 4 channels last"),
        ((210, 160, 3), "210x160 with 3 channels last"),
        ((4, 128), "vector"),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_an_arrays_layout_is_recognised_and_its_pixels_are_scaled(shape, read_as, dtype):
    module, _ = encoder(spaces.Box(0, 255, shape, dtype), scale=dtype is np.float32)
    assert read_as in describe_encoder(module)
    assert module(torch.from_numpy(np.full((1, *shape), 255, dtype))).abs().max() < 3


@pytest.mark.parametrize("channels_first", [True, False])
def test_stacked_frames_are_channels_of_the_same_pixel(channels_first):
    frames = torch.rand(2, 4, 3, 6, 5)  # batch, frame, colour, row, column
    module, _ = encoder(spaces.Box(0, 1, (4, 3, 6, 5) if channels_first else (4, 6, 5, 3)))
    expected = module.layers(torch.cat(frames.unbind(1), 1))
    if not channels_first:
        frames, expected = frames.movedim(2, -1), expected.movedim(1, -1)
    torch.testing.assert_close(module(frames), expected.flatten(1))


def test_pixels_that_are_standardised_are_not_scaled_again():
    space = spaces.Box(0, 255, (6, 6, 1), np.float32)
    assert [encoder(space, standardized=on)[0].gain for on in (False, True)] == [1 / 255, 1]


def test_every_multidiscrete_value_has_features_of_its_own():
    observations = torch.cartesian_prod(torch.arange(3), torch.arange(3))
    assert len(encoder(GRID)[0](observations).unique(dim=0)) == 9


def test_scaling_maps_the_bounds_and_leaves_unbounded_values():
    space = spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf]))
    assert encoder(space, scale=True)[0](torch.tensor([[0.0, 7], [4, -7]])).tolist() == [[-1, 7], [1, -7]]
    assert ActionRange(spaces.Box(2, 6, (1,)))(torch.tensor([[-1.0], [1.0]])).tolist() == [[2], [6]]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize(
    ("agent", "space", "network"),
    [
        ("dqn", spaces.Dict(image=IMAGE, grid=GRID), None),
        ("sac", spaces.Dict(grid=GRID, position=spaces.Box(0, 1, (2,))), None),
        ("ddpg", spaces.Box(0, 1, (3,)), Doubler),
    ],
)
@pytest.mark.slow
@pytest.mark.long_for("sac")
def test_an_agent_trains_every_weight_of_the_encoder_compiled(agent, space, network):
    env, options = Sampled(space, actions_for(agent)), {"network": network, "learning_starts": 32, "jit": True}
    before, after = (finished(agent, env, total_timesteps=steps, **options).policy for steps in (32, 64))
    assert not any(map(torch.equal, before.parameters(), after.parameters()))


@pytest.mark.parametrize(
    ("space", "network", "message"),
    [
        (spaces.Dict(action_mask=spaces.MultiBinary(2)), None, "action_mask"),
        (GRID, "torch.nn", '"module:Class"'),
        (GRID, "torch.nn:Identty", "Did you mean 'Identity'"),
        (IMAGE, "torch.nn:Identity", r"\[batch, features\]"),
    ],
)
def test_what_does_not_fit_is_named(space, network, message):
    with pytest.raises(ValueError, match=message):
        encoder(space, network)


def test_a_normaliser_goes_on_after_two_billion_steps():
    moments = Moments()
    moments.count.fill_(2**31 - 5)
    tandemrl.jit(moments.observe).scan(torch.ones(3, 1000))
    assert moments.mean.item() == pytest.approx(3000 / 2e9, rel=1e-3)
