"""The types that cross package boundaries. Boxes are pixel xyxy and images are RGB.

Shapes use B for images, T for targets, N for anchor points or objects, and C for classes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np
    import torch
    from torch import Tensor

type GridSizes = tuple[tuple[int, int, int], ...]  # (height, width, stride) of each pyramid level


@dataclass(frozen=True)
class Annotations:
    """The ground truth of one image, in its original pixels."""

    boxes: np.ndarray  # [N, 4] float32
    labels: np.ndarray  # [N] int64
    crowd: np.ndarray  # [N] bool: excluded from training, and matched by any number of detections
    ignored_regions: np.ndarray  # [regions, 4] float32, without a class
    width: int
    height: int
    image_id: float | str | None = None  # in a COCO file; it orders detections with equal scores
    exact_boxes: np.ndarray | None = None  # [N, 4] float64 for scoring, if float32 has rounded `boxes`
    areas: np.ndarray | None = None  # [N] float64: COCO's `area`, which sets the size class; NaN if absent


@dataclass(frozen=True)
class Detections:
    """The objects detected in one image, in its original pixels.

    A predictor returns float32, sorted by descending score. A detection file is read as float64, with label
    -1 for a category that is not evaluated. VisDrone files keep their order, which their protocol depends on.
    """

    boxes: np.ndarray  # [N, 4]
    scores: np.ndarray  # [N]
    labels: np.ndarray  # [N] int64
    track_ids: np.ndarray | None = field(default=None, kw_only=True)  # [N] int64, from 1; -1 without a track

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: slice | np.ndarray) -> Detections:
        """Return the detections that a mask, slice or index array selects."""
        track_ids = None if self.track_ids is None else self.track_ids[index]
        return Detections(self.boxes[index], self.scores[index], self.labels[index], track_ids=track_ids)


@dataclass(frozen=True)
class Targets:
    """The ground truth of a whole batch in flat tensors, padded so that few distinct shapes occur."""

    boxes: Tensor  # [T, 4] float32, in input pixels
    labels: Tensor  # [T] int64
    image_indices: Tensor  # [T] int64: the index of each target's image in the batch
    valid: Tensor  # [T] bool: false for padding


@dataclass(frozen=True)
class Batch:
    """Training images and their targets."""

    images: Tensor  # [B, height, width, 3] uint8
    targets: Targets

    def to(self, device: torch.device) -> Batch:
        return self._apply(lambda tensor: tensor.to(device, non_blocking=True))

    def pin_memory(self) -> Batch:
        """Copy the batch to page-locked memory. PyTorch's DataLoader calls this."""
        return self._apply(lambda tensor: tensor.pin_memory())

    def share_memory(self) -> Batch:
        return self._apply(lambda tensor: tensor.share_memory_())

    def _apply(self, function: Callable[[Tensor], Tensor]) -> Batch:
        return Batch(function(self.images), Targets(*map(function, vars(self.targets).values())))


@dataclass(frozen=True)
class DenseOutput:
    """A dense detector's raw output. Anchor points are ordered by pyramid level, then row, then column."""

    box_regression: Tensor  # [B, N, channels], in the encoding of the model's box coder
    class_logits: Tensor  # [B, N, C]
    anchor_points: Tensor  # [N, 2] float32: xy cell centers, in units of the stride
    strides: Tensor  # [N, 1] float32
    grid_sizes: GridSizes
    one_to_many: DenseOutput | None = None  # of an NMS-free head's auxiliary branch, in training mode


@dataclass(frozen=True)
class DenoisingOutput:
    """Each decoder layer's predictions for D perturbed copies of targets, followed by D negative queries."""

    boxes: Tensor  # [layers, B, 2D, 4] float32, in input pixels
    class_logits: Tensor  # [layers, B, 2D, C]
    target_indices: Tensor  # [B, D] int64
    weights: Tensor  # [B]: the weight of each of an image's queries in the loss


@dataclass(frozen=True)
class QueryOutput:
    """A DETR's raw output for Q queries. The last stage is the prediction, and the others are auxiliary."""

    boxes: Tensor  # [stages, B, Q, 4] float32, in input pixels
    class_logits: Tensor  # [stages, B, Q, C]
    image_size: tuple[int, int]  # height, width
    denoising: DenoisingOutput | None = None


class Predictions(NamedTuple):
    """Decoded model output before NMS, which every backend returns."""

    boxes: Tensor  # [B, N, 4] float32, in input pixels
    scores: Tensor  # [B, N, C] float32 probabilities


@dataclass(frozen=True)
class LossOutput:
    """A criterion's result. The training loss is the sum of `losses`."""

    losses: dict[str, Tensor]  # scalars, multiplied by their gains and divided by max(normalizer, 1)
    normalizer: Tensor  # the sum of the assignment weights; distributed training sums it over all ranks
