"""The head of PS-YOLO-plus."""

from collections.abc import Sequence

from torch import Tensor, nn

from psyolo.models.config import ModelConfig
from psyolo.models.conv import Conv
from psyolo.models.heads.layers import ClassLayer, DistanceLayer
from psyolo.models.registry import HEADS


@HEADS.register("plus")
class PlusHead(nn.Module):
    """A coupled head: each level has one convolution, shared by box regression and classification.

    It is 3×3 up to stride 16, and 1×1 on the wide levels above.
    """

    def __init__(
        self, in_channels: Sequence[int], strides: Sequence[int], num_classes: int, config: ModelConfig
    ) -> None:
        super().__init__()
        levels = list(zip(in_channels, strides, strict=True))
        self.hidden = nn.ModuleList(
            Conv(channels, channels, 3 if stride <= 16 else 1) for channels, stride in levels
        )
        self.distances = nn.ModuleList(map(DistanceLayer, in_channels))
        self.classes = nn.ModuleList(ClassLayer(channels, num_classes, stride) for channels, stride in levels)

    def forward(self, features: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        features = [conv(x) for conv, x in zip(self.hidden, features, strict=True)]
        return [(self.distances[level](x), self.classes[level](x)) for level, x in enumerate(features)]
