"""Exponential moving average (EMA) of a model's weights."""

import copy
import math

import torch
from torch import Tensor, nn


class ModelEma[Model: nn.Module]:
    """Keeps a copy of `model` that averages its parameters and floating-point buffers.

    After n updates the decay is `decay * (1 - exp(-n / ramp_updates))`, so early weights fade quickly.
    """

    def __init__(self, model: Model, decay: float, ramp_updates: float) -> None:
        self.model = copy.deepcopy(model).eval().requires_grad_(False)
        self.decay, self.ramp_updates = decay, ramp_updates
        self._ema_tensors, self._source_tensors = _list_float_tensors(self.model), _list_float_tensors(model)
        self._weight = self._ema_tensors[0].new_zeros(())

    def set_update_count(self, update_count: int) -> None:
        """Set the decay of the next `update`. `update_count` includes that update's optimizer step."""
        self._weight.fill_(1 - self.decay * (1 - math.exp(-update_count / self.ramp_updates)))

    def update(self) -> None:
        """Blend in the source model's weights. The decay is a tensor, so a CUDA graph can replay this."""
        differences = torch._foreach_sub(self._source_tensors, self._ema_tensors)
        torch._foreach_mul_(differences, self._weight)
        torch._foreach_add_(self._ema_tensors, differences)


def _list_float_tensors(model: nn.Module) -> list[Tensor]:
    tensors = (*model.parameters(), *model.buffers())
    return [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
