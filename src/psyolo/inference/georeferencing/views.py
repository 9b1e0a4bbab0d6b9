"""The detections of one photo or raster, with their positions on the ground."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from psyolo.inference.frame import Frame
from psyolo.inference.georeferencing.camera import CameraPose
from psyolo.inference.georeferencing.raster import RasterGeoreference
from psyolo.structures import Detections

Georeference = CameraPose | RasterGeoreference
_EDGE_MARGIN = 3  # in pixels; a box this close to the image border counts as truncated


class ImageFeatures(NamedTuple):
    pixels: np.ndarray  # [N, 2] xy
    descriptors: np.ndarray  # [N, 128] uint8


@dataclass(frozen=True)
class MapFrame(Frame):
    """A frame whose pixels may have a position on Earth."""

    georeference: Georeference | None = None


@dataclass(frozen=True)
class View:
    """One input file. It holds no pixels, so thousands fit in memory."""

    file_name: str
    image_size: tuple[int, int]  # width and height
    georeference: Georeference
    detections: Detections
    load_features: Callable[[], ImageFeatures] | None = None  # of a photo

    @cached_property
    def corners(self) -> np.ndarray:
        """The longitude and latitude [N, 4, 2] of each box's corners; NaN if they are not on the ground."""
        boxes = self.detections.boxes.astype(np.float64)
        return self.georeference.locate_pixels(boxes[:, [[0, 1], [0, 3], [2, 3], [2, 1]]])

    @cached_property
    def is_truncated(self) -> np.ndarray:
        """Whether each box touches the image border."""
        boxes = self.detections.boxes
        return np.hstack([boxes[:, :2], self.image_size - boxes[:, 2:]]).min(1) < _EDGE_MARGIN
