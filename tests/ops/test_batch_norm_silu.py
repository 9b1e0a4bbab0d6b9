import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from psyolo.ops.batch_norm_silu import batch_norm_silu, is_fusion_supported


def make_padded_input(shape, dtype=torch.float32):
    """Half of the rows are constant, like letterbox padding, which makes rounding errors accumulate."""
    torch.manual_seed(0)
    x = torch.randn(shape).add(1).to(dtype).contiguous(memory_format=torch.channels_last)
    x[:, :, : shape[2] // 2] = 0.447
    return x


@pytest.mark.parametrize("shape", [(4, 4, 320, 320), (3, 24, 5, 7), (2, 8, 1, 1), (2, 4096, 2, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.bfloat16, 1e-2)])
def test_output_gradients_and_buffers_match_float64_layers(shape, dtype, tolerance):
    x = make_padded_input(shape, dtype)
    norm, output_gradient = nn.BatchNorm2d(shape[1], eps=0.1, momentum=0.3), torch.randn(shape).to(dtype)
    nn.init.normal_(norm.weight)
    nn.init.normal_(norm.bias)
    reference_norm = copy.deepcopy(norm).double()
    assert is_fusion_supported(x, norm)

    def collect_tensors(function, x, layer):
        y = function(x.requires_grad_(), layer)
        gradients = torch.autograd.grad(y, [x, layer.weight, layer.bias], output_gradient.to(y.dtype))
        return y, *gradients, *layer.buffers()

    expected_tensors = collect_tensors(lambda x, layer: F.silu(layer(x)), x.double(), reference_norm)
    for actual, expected in zip(collect_tensors(batch_norm_silu, x, norm), expected_tensors, strict=True):
        assert (actual.double() - expected).norm() <= tolerance * expected.double().norm()


def test_float32_variance_of_large_padded_batch_is_accurate():
    x, norm = make_padded_input((4, 16, 320, 320)), nn.BatchNorm2d(16, momentum=1.0)
    batch_norm_silu(x, norm)
    torch.testing.assert_close(norm.running_var.double(), x.double().var((0, 2, 3)), rtol=6e-7, atol=0)
