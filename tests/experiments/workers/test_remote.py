"""What crosses between a driver and a worker, with both ends in this process."""

import pytest
import torch
from studies import TOY

from tandemrl.experiments.config.agent_files import find_agent
from tandemrl.experiments.config.settings import resolve
from tandemrl.experiments.workers.remote import RemoteWorker, TrainerServer
from tandemrl.experiments.workers.user_code import UserCode


class Loopback(RemoteWorker):
    def __init__(self, settings):
        self.server = TrainerServer(UserCode.of(settings, shares_disk=True), shares_disk=True)

    def ready(self):
        return True

    def stop(self):
        pass

    def _exchange(self, request):
        return self.server.serve(request)


@pytest.mark.filterwarnings("default")
def test_a_warning_keeps_its_category(inline_workers):
    settings = resolve(find_agent(TOY), {"env_id": "probes:Payer", "device": "cpu", "warns": True})
    with pytest.warns(Warning) as caught:
        Loopback(settings).check(settings, {})
    categories = {str(warning.message): warning.category for warning in caught}
    assert categories["The toy is old."] is FutureWarning
    assert categories["The toy is traced."] is torch.jit.TracerWarning
