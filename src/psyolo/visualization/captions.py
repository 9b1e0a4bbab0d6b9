"""Box captions, which are drawn only where they cover no box and no other caption."""

import itertools
from collections.abc import Sequence
from functools import lru_cache

import cv2
import numpy as np

FONT = cv2.FONT_HERSHEY_SIMPLEX
FONT_SCALE_PER_PIXEL = 1 / 36  # of line height

type Color = tuple[float, ...]


def draw_caption(
    canvas: np.ndarray,
    occupied: np.ndarray,
    outline: Sequence[int],
    texts: Sequence[str],
    color: Color,
    line_height: int,
) -> None:
    """Draw the first of `texts` that fits above or below the xyxy `outline`, if any does.

    `occupied` [height, width] marks the pixels that must stay visible, and is updated in place.
    """
    left, top, _, bottom = outline
    for text, y in itertools.product(texts, (top - line_height, bottom + 1)):
        patch = _render_caption(text, color, line_height)
        x = max(min(left, canvas.shape[1] - patch.shape[1]), 0)
        region = np.s_[y : y + line_height, x : x + patch.shape[1]]
        if y >= 0 and occupied[region].shape == patch.shape[:2] and not occupied[region].any():
            canvas[region], occupied[region] = patch, True
            return


def measure_text_width(text: str, line_height: int) -> int:
    return cv2.getTextSize(text, FONT, line_height * FONT_SCALE_PER_PIXEL, 1)[0][0]


@lru_cache(4096)
def _render_caption(text: str, color: Color, line_height: int) -> np.ndarray:
    """Return black `text` on `color`, as RGB [line_height, width, 3]."""
    patch = np.full((line_height, measure_text_width(text, line_height) + 2, 3), color, np.uint8)
    origin = 1, line_height - line_height // 4
    return cv2.putText(patch, text, origin, FONT, line_height * FONT_SCALE_PER_PIXEL, 0, 1, cv2.LINE_AA)
