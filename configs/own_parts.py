"""A custom block, neck, head and transform. Run it with: psyolo train own_parts.py ..."""

from collections.abc import Sequence

import albumentations
from torch import Tensor, nn

import psyolo
from psyolo.models.blocks import up
from psyolo.models.config import ModelConfig
from psyolo.models.conv import Conv
from psyolo.models.heads import ClassLayer, DistanceLayer


@psyolo.register_block("depthwise")
class DepthwiseBlock(nn.Module):
    """A block must preserve its input's shape."""

    def __init__(self, channels: int, expansion: float) -> None:
        super().__init__()
        self.layers = nn.Sequential(Conv(channels, channels, 5, groups=channels), Conv(channels, channels))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.layers(x)


@psyolo.register_neck("top-down")
class TopDownNeck(nn.Module):
    """Maps the backbone's features at strides 4 to 32 to outputs with `widths` channels at `strides`."""

    strides = (4, 8, 16)

    def __init__(self, in_channels: Sequence[int], config: ModelConfig) -> None:
        super().__init__()
        width = config.width(256)
        self.widths = (width, width, width)
        self.laterals = nn.ModuleList(Conv(channels, width) for channels in in_channels)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        l2, l3, l4, l5 = (lateral(x) for lateral, x in zip(self.laterals, features, strict=True))
        p4 = l4 + up(l5)
        p3 = l3 + up(p4)
        return [l2 + up(p3), p3, p4]


@psyolo.register_head("plain")
class PlainHead(nn.Module):
    """Returns a pair of maps for each level: box regression and class logits."""

    def __init__(
        self, in_channels: Sequence[int], strides: Sequence[int], num_classes: int, config: ModelConfig
    ) -> None:
        super().__init__()
        self.distances = nn.ModuleList(DistanceLayer(channels) for channels in in_channels)
        levels = zip(in_channels, strides, strict=True)
        self.classes = nn.ModuleList(ClassLayer(channels, num_classes, stride) for channels, stride in levels)

    def forward(self, features: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        return [(self.distances[level](x), self.classes[level](x)) for level, x in enumerate(features)]


@psyolo.register_transform("dusk")
def build_dusk_transform() -> albumentations.BasicTransform:
    return albumentations.RandomGamma(gamma_limit=(150, 250))


@psyolo.register_config("own-parts")
def build_config() -> psyolo.Experiment:
    base = psyolo.get_config("ps-yolo-n")
    components = {"model.block": "depthwise", "model.neck": "top-down", "model.head": "plain"}
    transforms = base.augment.transforms | {"dusk": 0.1}
    return psyolo.override(base, {**components, "augment.transforms": transforms})
