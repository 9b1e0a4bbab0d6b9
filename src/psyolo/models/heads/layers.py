"""The output layers of a head. Bias initialization and fine-tuning find them by their types."""

import math

import torch
from torch import nn

from psyolo.ops.box_coders import DEFAULT_BOX_CODER


class DistanceLayer(nn.Conv2d):
    """The 1×1 box regression layer. With a custom box coder, pass its `channel_count` as `out_channels`."""

    def __init__(self, in_channels: int, out_channels: int = DEFAULT_BOX_CODER.channel_count) -> None:
        super().__init__(in_channels, out_channels, 1)
        self.bias = nn.Parameter(torch.ones(out_channels))


class ClassLayer(nn.Conv2d):
    """The 1×1 classification layer. Its bias starts at a prior of five objects per 640 px image at `stride`.

    Fine-tuning copies its output channels by class name.
    """

    def __init__(self, in_channels: int, num_classes: int, stride: int) -> None:
        super().__init__(in_channels, num_classes, 1)
        self.bias = nn.Parameter(torch.full((num_classes,), math.log(5 / num_classes / (640 / stride) ** 2)))
