"""Drawing detections on an image, with OpenCV."""

import itertools
from collections.abc import Sequence
from functools import cache

import cv2
import numpy as np

from psyolo.structures import Detections
from psyolo.visualization.captions import FONT, FONT_SCALE_PER_PIXEL, draw_caption, measure_text_width

_MAX_CHARACTER = "\u04ff"  # the font has no glyphs after the Cyrillic block
_MAX_CAPTIONS, _MAX_SPARSE_BOXES = 500, 30
_MAX_PROTECTED_LINES = 12  # captions may cover a larger box, which often contains others
_MAX_LEGEND_ENTRIES = 12
# Distinct from each other, and visible both on white paper and on aerial images.
_CLASS_PALETTE = "f58231 b05cff ff3347 2fbf4f 3d7bff f032e6 ffc800 1fc8e8 a4d60f ff9eb5"
_MIN_LIGHTNESS, _MAX_LIGHTNESS, _MIN_CHROMA = 40, 88, 25  # in CIELAB, of the colors of further classes


def draw_detections(image: np.ndarray, detections: Detections, class_names: Sequence[str]) -> np.ndarray:
    """Return a copy of an RGB uint8 `image` with boxes colored by class, and a legend of class counts.

    A caption has the class and the score, or the track ID and the class. It is shortened to the score or the
    ID beside a small box or where space is short, and omitted if that does not fit either.
    """
    canvas, thickness = image.copy(), 1 + max(image.shape) // 1800
    occupied = np.zeros(image.shape[:2], bool)
    line_height = min(max(max(image.shape) // 80, 12), 48)  # in pixels
    colors = list(map(tuple, (255 * compute_class_colors(class_names)).round().tolist()))
    class_names = [
        name if max(name, default="") <= _MAX_CHARACTER else f"class {label}"
        for label, name in enumerate(class_names)
    ]
    labels, counts = np.unique(detections.labels, return_counts=True)
    order = (-counts).argsort(kind="stable")[:_MAX_LEGEND_ENTRIES]
    legend = {int(labels[index]): f"{class_names[labels[index]]}: {counts[index]}" for index in order}
    if legend:  # before the boxes, so that it covers none
        width = max(measure_text_width(text, line_height) for text in legend.values()) + line_height
        height = line_height * len(legend) + line_height // 2
        left, top = _find_emptiest_corner(detections.boxes, image.shape[1::-1], (width, height))
        canvas[top : top + height, left : left + width] //= 3
        occupied[top : top + height, left : left + width] = True
        font_scale = line_height * FONT_SCALE_PER_PIXEL
        for line_number, (label, text) in enumerate(legend.items(), 1):
            origin = left + line_height // 2, top + line_number * line_height
            cv2.putText(canvas, text, origin, FONT, font_scale, colors[label], 1, cv2.LINE_AA)

    outlines = detections.boxes.round().astype(int) + np.array([-1, -1, 0, 0])  # just outside the object
    track_ids = [-1] * len(detections) if detections.track_ids is None else detections.track_ids.tolist()
    columns = outlines.tolist(), detections.labels.tolist(), detections.scores.tolist(), track_ids
    rows = list(zip(*columns, strict=True))
    for (left, top, right, bottom), label, *_ in reversed(rows):  # the highest score is drawn last
        cv2.rectangle(canvas, (left, top), (right, bottom), colors[label], thickness)
        if max(right - left, bottom - top) < _MAX_PROTECTED_LINES * line_height:
            occupied[max(top, 0) : bottom + 1, max(left, 0) : right + 1] = True
    caption_height = max(line_height * 3 // 4, 12)
    for outline, label, score, track_id in rows[:_MAX_CAPTIONS]:
        texts = [f"{class_names[label]} {score:.2f}", f"{score:.2f}"]
        if track_id > 0:
            texts = [f"{track_id} {class_names[label]}", str(track_id)]
        is_small = len(rows) > _MAX_SPARSE_BOXES and outline[2] - outline[0] < 3 * caption_height
        draw_caption(canvas, occupied, outline, texts[is_small:], colors[label], caption_height)
    return canvas


def compute_class_colors(class_names: Sequence[str]) -> np.ndarray:
    """Return the RGB colors [classes, 3], from 0 to 1.

    They are assigned in alphabetical order, because weights and datasets may list the same classes in
    different orders.
    """
    return _build_palette(len(class_names))[np.argsort([name.casefold() for name in class_names]).argsort()]


@cache
def _build_palette(color_count: int) -> np.ndarray:
    """Return RGB colors [color_count, 3]: _CLASS_PALETTE, then farthest-point samples in CIELAB."""
    palette = np.frombuffer(bytes.fromhex(_CLASS_PALETTE), np.uint8).reshape(-1, 3)
    candidates = np.vstack([palette, list(itertools.product(range(0, 256, 17), repeat=3))]) / 255
    lab = cv2.cvtColor(candidates[None].astype(np.float32), cv2.COLOR_RGB2Lab)[0]
    lightness, chroma = lab[:, 0], np.linalg.norm(lab[:, 1:], axis=1)
    is_visible = (lightness > _MIN_LIGHTNESS) & (lightness < _MAX_LIGHTNESS) & (chroma > _MIN_CHROMA)
    distances, indices = np.where(is_visible, np.inf, 0), []
    for count in range(color_count):
        indices.append(count if count < len(palette) else int(distances.argmax()))
        distances = np.minimum(distances, np.linalg.norm(lab - lab[indices[-1]], axis=1))
    return candidates[indices]


def _find_emptiest_corner(boxes: np.ndarray, image_size: Sequence[int], size: Sequence[int]) -> list[int]:
    """Return [left, top] of the corner region of `size` (width, height) with the fewest `boxes`."""
    origins = np.array([(0, 0), (1, 0), (0, 1), (1, 1)]) * np.subtract(image_size, size).clip(min=0)
    intersects = (boxes[:, None, :2] < origins + size) & (boxes[:, None, 2:] > origins)
    return origins[intersects.all(2).sum(0).argmin()].tolist()
