"""`AveragedModel.update_parameters` in a form that can be recorded.

Torch's method asks on the host whether this is the first update, which copies the model where later ones average it.
This one computes both and chooses in a tensor.
"""

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn


@torch.no_grad()
def update_parameters(self: AveragedModel, model: nn.Module) -> None:
    """Has the effect of torch's method of this name."""
    averages: list[Tensor] = list(self.parameters())
    latest: list[Tensor] = list(model.parameters())
    if self.use_buffers:
        averages += self.module.buffers()
        latest += model.buffers()
    else:
        for own, buffer in zip(self.module.buffers(), model.buffers(), strict=True):
            own.copy_(buffer)

    groups: dict[tuple[torch.device, torch.dtype], list[tuple[Tensor, Tensor]]] = {}
    for average, value in zip(averages, latest, strict=False):
        pair = average.detach(), value.detach().to(average.device)
        groups.setdefault((average.device, average.dtype), []).append(pair)
    for (device, _), pairs in groups.items():
        count = self.n_averaged.to(device)
        if self.multi_avg_fn is not None:
            self.multi_avg_fn([average for average, _ in pairs], [value for _, value in pairs], count)
        else:
            for average, value in pairs:
                average.copy_((self.avg_fn or get_swa_avg_fn())(average, value, count))
        for average, value in pairs:
            average.copy_(torch.where(count == 0, value, average))
    self.n_averaged.add_(1)
