"""The unit of input to prediction."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

DEFAULT_FPS = 30.0
MAX_FPS = 1000  # a container that reports more reports its time base


@dataclass(frozen=True)
class Frame:
    """One image, TIFF page or video frame, and its origin."""

    image: np.ndarray  # RGB uint8 [height, width, 3]
    path: Path | None = None  # None for a camera, a network stream or an in-memory image
    frame_index: int | None = None  # zero-based; None for a still image
    timestamp: float | None = None  # in seconds since the first frame; None unless it is from a video
    fps: float = DEFAULT_FPS  # nominal; the timestamps may be irregular
    full_size: tuple[int, int] | None = None  # of a raster, which `image` may show at a reduced size

    def draw_overlay(self, canvas: np.ndarray) -> None:
        """Draw what a stage adds to the annotated image, such as counting lines, in place."""
