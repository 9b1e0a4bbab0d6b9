"""Inference with PyTorch."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from psyolo.checkpoint.weights import ModelMetadata
from psyolo.models.architectures.base import DetectionModel
from psyolo.models.architectures.dense import has_custom_modules, normalize_images
from psyolo.models.conv import fuse_batch_norm
from psyolo.structures import Predictions
from psyolo.utils.cuda_graph import CudaGraphRunner
from psyolo.utils.device import resolve_dtype


class InferenceModel(nn.Module):
    """A copy of a model with fused BatchNorm and decoded outputs. Exports contain this module."""

    def __init__(self, model: DetectionModel) -> None:
        super().__init__()
        self.model = fuse_batch_norm(model)

    def forward(self, images: Tensor) -> Predictions:
        """Predict on RGB `images` [batch, 3, height, width] in 0..1."""
        return self.model.decode_predictions(self.model(images))


def disable_tf32_convolutions(model: nn.Module) -> None:
    """Make each zero-padded Conv2d of `model` compute in full float32 with cuDNN, whose default is TF32.

    The public switches are process-wide, and `cudnn.flags` raises once a program has set `fp32_precision`.
    `torch._convolution`, which `conv2d` calls with their values, takes them as arguments.
    """
    for module in model.modules():
        if (
            isinstance(module, nn.Conv2d)
            and module.padding_mode == "zeros"
            and not isinstance(module.padding, str)
        ):
            module._conv_forward = partial(  # type: ignore[method-assign]
                torch._convolution,
                stride=module.stride,
                padding=module.padding,
                dilation=module.dilation,
                transposed=False,
                output_padding=(0, 0),
                groups=module.groups,
                benchmark=False,
                deterministic=torch.backends.cudnn.deterministic,
                cudnn_enabled=torch.backends.cudnn.enabled,
                allow_tf32=False,
            )


class PyTorchBackend:
    """Runs a copy of `model` on `device`. `precision` is auto, fp32, bf16 or fp16."""

    name, input_shape, embedded_nms = "pytorch", None, None

    def __init__(
        self,
        model: DetectionModel,
        metadata: ModelMetadata,
        device: torch.device,
        precision: str,
        use_cuda_graphs: bool = True,
    ) -> None:
        self.metadata, self.device, self.requires_nms = metadata, device, model.requires_nms
        is_cuda = device.type == "cuda"
        # fp16 has three more mantissa bits than bf16, and inference has no gradients that could underflow.
        self.dtype = resolve_dtype("fp16" if is_cuda and precision == "auto" else precision, device)
        self.precision = str(self.dtype).removeprefix("torch.")
        self.module = InferenceModel(model).to(device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if is_cuda and self.dtype == torch.float32:
            disable_tf32_convolutions(self.module)
        self._run_model: Callable[[Tensor], Predictions] = self.forward
        if use_cuda_graphs and is_cuda and self.dtype != torch.float32 and not has_custom_modules(model):
            self._run_model = CudaGraphRunner(self.forward, device)

    @torch.inference_mode()
    def __call__(self, images: Tensor | np.ndarray) -> Predictions:
        return self._run_model(torch.as_tensor(images, device=self.device))

    def forward(self, images: Tensor) -> Predictions:
        """Predict on uint8 `images` [batch, height, width, 3] on the device, without a CUDA graph."""
        return self.module(normalize_images(images, self.dtype))
