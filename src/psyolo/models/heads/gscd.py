"""GSCD, the shared-convolution head of PS-YOLO."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from psyolo.models.config import ModelConfig
from psyolo.models.conv import Conv
from psyolo.models.heads.layers import ClassLayer, DistanceLayer
from psyolo.models.registry import HEADS


class GroupNorm(nn.GroupNorm):
    """GroupNorm that trains in contiguous format: two copies cost less than the channels-last backward."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.requires_grad:
            return super().forward(input)
        return super().forward(input.contiguous()).contiguous(memory_format=torch.channels_last)


@HEADS.register("gscd")
class GSCD(nn.Module):
    """One convolution stack shared by all levels. It uses GroupNorm because their statistics differ."""

    def __init__(
        self,
        in_channels: Sequence[int],
        strides: Sequence[int],
        num_classes: int,
        config: ModelConfig,
        depthwise: bool = True,
    ) -> None:
        super().__init__()
        dim = config.width(256)

        def build_conv(channels: int, kernel_size: int, groups: int = 1) -> Conv:
            return Conv(channels, dim, kernel_size, groups=groups, norm=GroupNorm(16, dim))

        self.adapters = nn.ModuleList(build_conv(channels, 3) for channels in in_channels)
        self.shared = nn.Sequential(build_conv(dim, 3, dim if depthwise else 1), build_conv(dim, 1))
        self.distances = DistanceLayer(dim)
        self.classes = ClassLayer(dim, num_classes, stride=16)
        self.scales = nn.Parameter(torch.ones(len(in_channels)))

    def forward(self, features: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        features = [self.shared(adapter(x)) for adapter, x in zip(self.adapters, features, strict=True)]
        return [(self.distances(x) * self.scales[level], self.classes(x)) for level, x in enumerate(features)]


# The head as the paper's text describes it. The parameter counts in its tables require the depthwise layer.
HEADS.register("gscd-prose")(partial(GSCD, depthwise=False))
