"""BatchNorm and SiLU as one training operation, for channels-last tensors on a CPU.

PyTorch's kernel accumulates a whole channel in one float32, which gives an error of 1e-3 in the statistics of
a 640 px batch, and it is slow with few channels. Viewing many pixels as one wide row fixes both. Recomputing
the normalized values in the backward pass also saves a third of the activation memory.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

_ROW_WIDTH = 2048
_FLOAT32_ROW_COUNT = 256


def is_fusion_supported(x: Tensor, norm: nn.Module) -> bool:
    """Return whether `batch_norm_silu(x, norm)` can replace `F.silu(norm(x))`."""
    return (
        x.is_cpu
        and not torch.compiler.is_compiling()
        and type(norm) is nn.BatchNorm2d
        and norm.training
        and norm.affine
        and norm.track_running_stats
        and norm.momentum is not None
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def batch_norm_silu(x: Tensor, norm: Any) -> Tensor:
    """Return `F.silu(norm(x))` for `x` [B, channels, height, width], and update the running statistics."""
    channels = x.shape[1]
    pixel_count = x.numel() // channels
    # Fewer, wider rows sum more accurately but more slowly, which is worthwhile only in float32.
    max_width = max(_ROW_WIDTH, x.numel() // _FLOAT32_ROW_COUNT) if x.itemsize > 2 else _ROW_WIDTH
    width = _compute_row_width(x, max_width)
    with torch.no_grad():
        buffers = norm.weight.new_zeros(2, width)  # without running buffers, the statistics have x's dtype
        statistics = torch.batch_norm_update_stats(_view_as_rows(x, width), buffers[0], buffers[1], 0.0)
        means, variances = (statistic.view(-1, channels) for statistic in statistics)
        mean = means.mean(0)
        variance = variances.addcmul_(means.sub_(mean), means).mean(0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance * (pixel_count / (pixel_count - 1)), norm.momentum)
        norm.num_batches_tracked += 1
    return _BatchNormSiLU.apply(x, norm.weight, norm.bias, mean, variance, norm.eps)


class _BatchNormSiLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        pixels_per_row = _compute_row_width(x, _ROW_WIDTH) // len(mean)
        tiled = torch.stack([weight, bias, mean, variance]).repeat(1, pixels_per_row)
        ctx.save_for_backward(x, weight, mean, (variance + eps).rsqrt(), tiled)
        ctx.eps = eps
        return nn.functional.silu(_normalize_input(x, tiled, eps), inplace=True)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_std, tiled = ctx.saved_tensors
        buffer = _normalize_input(x, tiled, ctx.eps)
        # A strided gradient, such as a slice of a concatenation's, would use a kernel eight times slower.
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        torch.ops.aten.silu_backward(gradient, buffer, grad_input=buffer)
        gradients = torch.ops.aten.native_batch_norm_backward(
            buffer, x, weight, None, None, mean, inverse_std, True, ctx.eps, [True, True, True]
        )
        return *gradients, None, None, None


def _normalize_input(x: Tensor, tiled: Tensor, eps: float) -> Tensor:
    """Apply BatchNorm with `tiled` [4, row width]: weight, bias, mean and variance, repeated per pixel."""
    out, width = torch.empty_like(x), tiled.shape[1]
    rows, out_rows = _view_as_rows(x, width), _view_as_rows(out, width)
    outputs = out_rows, tiled.new_empty(0), tiled.new_empty(0)
    weight, bias, mean, variance = tiled
    torch.native_batch_norm(rows, weight, bias, mean, variance, False, 0.0, eps, out=outputs)
    return out


def _compute_row_width(x: Tensor, max_width: int) -> int:
    """Return a row length in elements: a power-of-two number of pixels that divides `x` evenly."""
    channels = x.shape[1]
    return channels * math.gcd(x.numel() // channels, 1 << (max_width // channels // 2).bit_length())


def _view_as_rows(x: Tensor, width: int) -> Tensor:
    return x.permute(0, 2, 3, 1).view(-1, width)
