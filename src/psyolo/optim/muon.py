"""Muon (Jordan et al., 2024) for convolutions: Nesterov momentum with orthogonalized updates."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Optimizes channels-last convolution kernels, each as a matrix [out_channels, fan_in].

    `torch.optim.Muon` accepts only 2D parameters and processes them one by one. This class orthogonalizes all
    kernels of one shape in a batch, in `dtype`. `weight_decay` is decoupled.
    """

    def __init__(
        self, kernels: list[Tensor], weight_decay: float, momentum: float, dtype: torch.dtype
    ) -> None:
        super().__init__([{"name": "kernels", "params": kernels}], {"lr": kernels[0].new_zeros(())})
        self.weight_decay, self.momentum, self.dtype = weight_decay, momentum, dtype
        self._kernels_by_shape = defaultdict(list)
        for kernel in kernels:
            self._kernels_by_shape[_view_as_matrix(kernel).shape].append(kernel)
            self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)
        self._kernels = [kernel for group in self._kernels_by_shape.values() for kernel in group]
        self._matrices = [_view_as_matrix(kernel.detach()) for kernel in self._kernels]
        self.compute_updates: Callable[[], list[Tensor]] = self._compute_updates  # replaced by its CUDA graph

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        lr = self.param_groups[0]["lr"]
        torch._foreach_mul_(self._matrices, 1 - lr * self.weight_decay)
        torch._foreach_sub_(self._matrices, torch._foreach_mul(self.compute_updates(), lr))

    def _compute_updates(self) -> list[Tensor]:
        """Advance the momentum and return each kernel's update, before scaling by the lr."""
        gradients: list[Any] = [kernel.grad for kernel in self._kernels]
        buffers = [self.state[kernel]["momentum_buffer"] for kernel in self._kernels]
        torch._foreach_lerp_(buffers, gradients, 1 - self.momentum)
        nesterov_gradients = iter(torch._foreach_lerp(gradients, buffers, self.momentum))
        updates: list[Tensor] = []
        for (row_count, column_count), group in self._kernels_by_shape.items():
            matrices = torch.stack([_view_as_matrix(next(nesterov_gradients)) for _ in group])
            orthogonal = _orthogonalize_matrices(matrices, self.dtype).to(matrices.dtype).contiguous()
            updates += (orthogonal * max(1, row_count / column_count) ** 0.5).unbind()
        return updates


def _view_as_matrix(kernel: Tensor) -> Tensor:
    return kernel.permute(0, 2, 3, 1).view(len(kernel), -1)


def _orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of `matrices` [N, rows, columns] near 1 by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize_matrices(matrices.mT, dtype).mT
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), x, beta=linear)
    return x
