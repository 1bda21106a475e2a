"""Fifty lowered updates against fifty eager ones."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Normal
from torch.optim import SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop, swa_utils

from tandemrl import jit

OPTIMIZERS = {
    "Adam": Adam,
    "Adam with options": partial(Adam, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, amsgrad=True),
    "fused Adam": partial(Adam, fused=True),
    "AdamW": AdamW,
    "RAdam": partial(RAdam, lr=0.03),
    "RAdam with a long memory": partial(RAdam, lr=0.03, betas=(0.9, 0.99999)),
    "RAdam with options": partial(RAdam, lr=0.01, betas=(0.8, 0.9), weight_decay=0.1, decoupled_weight_decay=True),
    "NAdam": partial(NAdam, weight_decay=0.1, momentum_decay=0.05),
    "Adamax": partial(Adamax, weight_decay=0.1),
    "Adagrad": partial(Adagrad, lr_decay=0.1, initial_accumulator_value=0.5, weight_decay=0.1),
    "Adadelta": Adadelta,
    "RMSprop": RMSprop,
    "centred RMSprop": partial(RMSprop, centered=True),
    "RMSprop with momentum": partial(RMSprop, lr=1e-3, momentum=0.9, weight_decay=0.01),
    "SGD": SGD,
    "SGD with momentum": partial(SGD, lr=0.01, momentum=0.9),
    "damped SGD": partial(SGD, momentum=0.9, dampening=0.5, maximize=True),
    # The foreach form, a GPU's default, leaves its own scratch values in .grad.
    "Nesterov SGD": partial(SGD, lr=0.01, momentum=0.9, nesterov=True, foreach=False),
}


class Regression:
    def __init__(self, optimizer, device):
        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).to(device)
        self.optimizer = optimizer(self.network.parameters())
        self.x, self.y = torch.randn(50, 16, 3, device=device), torch.randn(50, 16, 1, device=device)

    def update(self, x, y):
        loss = F.mse_loss(self.network(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def each(self, update, rows=range(50)):
        return torch.stack([update(self.x[row], self.y[row]) for row in rows])

    def state(self):
        grads = [parameter.grad for parameter in self.network.parameters()]
        return self.network.state_dict(), self.optimizer.state_dict()["state"], grads


def assert_agree(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_calls_and_scans_agree_with_eager_steps(device, name):
    eager, lowered = (Regression(OPTIMIZERS[name], device) for _ in range(2))
    fast = jit(lowered.update)
    losses = torch.cat([lowered.each(fast, range(5)), fast.scan(lowered.x[5:], lowered.y[5:])])
    assert_agree(losses, eager.each(eager.update))
    assert_agree(lowered.state(), eager.state())


def test_damped_momentum_counts_a_first_gradient_of_zero():
    weight = nn.Parameter(torch.zeros(()))
    optimizer = SGD([weight], 1.0, momentum=0.5, dampening=0.75)
    jit(lambda x: (optimizer.zero_grad(), (weight * x).backward(), optimizer.step())).scan(torch.tensor([0.0, 4.0]))
    assert weight.item() == -1


AVERAGES = {
    "equal weights": {},
    "EMA with buffers": {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7), "use_buffers": True},
    "foreach": {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
    "own function": {"avg_fn": lambda average, latest, count: (average * count + latest) / (count + 2)},
}


@pytest.mark.parametrize("name", AVERAGES)
def test_an_averaged_model_follows_from_its_first_update(device, name):
    def outcome(wrap):
        task = Regression(partial(SGD, lr=0.1), device)
        task.network.append(nn.BatchNorm1d(1, device=device))
        averaged = swa_utils.AveragedModel(task.network, **AVERAGES[name]).to(device)

        def update(x, y):
            loss = task.update(x, y)
            averaged.update_parameters(task.network)
            return loss

        task.each(wrap(update), range(6))
        return averaged.state_dict()

    assert_agree(outcome(jit), outcome(lambda function: function))


def test_eager_steps_and_loaded_states_mix_in(device):
    def outcome(wrap):
        task = Regression(partial(Adam, lr=0.01), device)
        update = wrap(task.update)
        task.each(task.update, range(3))
        task.each(update, range(3, 10))
        saved = copy.deepcopy((task.network.state_dict(), task.optimizer.state_dict()))
        task.each(update, range(10, 20))
        task.network.load_state_dict(saved[0])
        task.optimizer.load_state_dict(saved[1])
        for row in range(20, 50):
            task.each(update if row % 3 else task.update, [row])
        return task.state()

    assert_agree(outcome(jit), outcome(lambda function: function))


@pytest.mark.filterwarnings("error")
def test_a_scheduler_is_followed_without_recording_again(device):
    def outcome(wrap):
        task = Regression(Adam, device)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(task.optimizer, 0.05, total_steps=51)  # moves β₁ too
        update = wrap(task.update)
        for row in range(50):
            task.each(update, [row])
            scheduler.step()
        return task.state()

    assert_agree(outcome(jit), outcome(lambda function: function))


def test_an_actor_critic_update_as_people_write_it(device):
    def outcome(wrap):
        torch.manual_seed(0)
        actor = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Tanh(), nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 2))
        critic = nn.Sequential(nn.Linear(33, 8), nn.SiLU(), nn.Dropout(0.25 * (device == "cpu")), nn.Linear(8, 1))
        networks = nn.ModuleList([actor, critic, copy.deepcopy(actor), copy.deepcopy(critic)]).to(device)
        optimizers = Adam(actor.parameters()), RMSprop(critic.parameters(), 1e-3)

        def update(batch, train_actor):
            flat = batch["obs"].flatten(1)
            loss = F.smooth_l1_loss(critic(torch.cat([flat, batch["action"]], 1)), batch["reward"])
            optimizers[1].zero_grad(set_to_none=False)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(critic.parameters(), 0.1)
            optimizers[1].step()
            if train_actor:
                mean, log_std = actor(batch["obs"]).chunk(2, 1)
                policy = Normal(mean, log_std.exp())
                action = policy.rsample()
                actor.zero_grad()
                (0.1 * policy.log_prob(action) - critic(torch.cat([flat, action.tanh()], 1))).mean().backward()
                optimizers[0].step()
                for online, target in zip(actor.parameters(), networks[2].parameters(), strict=True):
                    target.data.copy_(0.1 * online.data + 0.9 * target.data)
                with torch.no_grad():
                    for online, target in zip(critic.parameters(), networks[3].parameters(), strict=True):
                        target.lerp_(online, 0.1)
            return {"loss": loss.detach(), "norm": norm}

        step, shapes = wrap(update), {"obs": (8, 2, 4, 4), "action": (8, 1), "reward": (8, 1)}
        results = [
            step({name: torch.randn(shape, device=device) for name, shape in shapes.items()}, row % 2 == 1)
            for row in range(50)
        ]
        return results, networks.state_dict(), [optimizer.state_dict()["state"] for optimizer in optimizers]

    with torch.backends.cudnn.flags(enabled=False):
        assert_agree(outcome(jit), outcome(lambda function: function))
