import pytest
import torch
from probes import Counter

from tandemrl import Collector, jit, make_vec
from tandemrl.bridge.interop import reads


def test_checks_wait_for_a_read_and_are_judged_in_order():
    seen = []
    with reads.one_round():
        reads.check([torch.tensor(2**40 + 1), torch.tensor([0.5])], lambda *values: seen.append(values))
        reads.check([torch.tensor(True)], lambda *values: seen.append(values))
        assert not seen
        assert reads.read([torch.tensor(3, dtype=torch.bfloat16)]) == [3]
        assert seen == [(2**40 + 1, 0.5), (1,)]


def test_a_failed_check_is_raised_in_place_of_what_it_caused():
    collector = Collector(make_vec(Counter(), 2, device="cpu"), lambda obs, action: action.expand(2), 3)
    collector.collect(action=1)
    with pytest.raises(ValueError, match="action 9 is not in"), reads.one_round():
        torch.zeros(8)[collector.collect(action=9)["action"]]
    assert collector.collect(action=2)["reward"].unique() == 2


def test_an_integer_that_does_not_fit_is_found_by_the_end_of_the_round():
    fast = jit(lambda x: x + 1)
    fast(torch.tensor(1)), fast(torch.tensor(1))
    with pytest.raises(ValueError, match="1099511627776 does not fit"), reads.one_round():
        fast(torch.tensor(2**40))


def test_a_recording_never_meets_data_that_a_waiting_check_would_refuse():
    collector = Collector(make_vec(Counter(), 2, device="cpu"), lambda obs: torch.full((2,), 9), 3)
    went_on = []
    with pytest.raises(ValueError, match="action 9 is not in"), reads.one_round():
        went_on.append(jit(lambda action: torch.zeros(8)[action])(collector.collect()["action"]))
    assert not went_on
