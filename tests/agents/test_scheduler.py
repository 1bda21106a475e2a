"""A learning rate scheduler among an agent's parts."""

import torch

import tandemrl
from tandemrl.agents import learning


def parts():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 1.0)
    return weight, {"optimizer": optimizer, "scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)}


def test_a_scheduled_learning_rate_is_restored_and_any_other_is_the_configs():
    _, saved = parts()
    saved["optimizer"].step()
    saved["scheduler"].step()
    state = learning.save_parts(saved, torch.device("cpu"))
    for names, expected in ((["optimizer", "scheduler"], 0.5), (["optimizer"], 1.0)):
        _, fresh = parts()
        learning.load_parts({name: fresh[name] for name in names}, torch.device("cpu"), state)
        assert fresh["optimizer"].param_groups[0]["lr"] == expected


def test_a_scheduler_within_a_functions_reach_does_not_make_it_record_again():
    weight, own = parts()

    @tandemrl.jit
    def descend():
        own["optimizer"].zero_grad()
        weight.sum().backward()
        own["optimizer"].step()

    for _ in range(3):
        descend()
        own["scheduler"].step()
    assert weight.item() == 1 - 1 - 0.5 - 0.25 and "recorded once" in descend.explain()
