"""Grids of images with their ground truth, detections, errors or heat maps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import matplotlib
import numpy as np
from matplotlib.collections import PolyCollection
from matplotlib.patches import Patch

from psyolo.config.experiment import Experiment
from psyolo.data.augmenter import Augmenter
from psyolo.data.image_cache import ImageCache
from psyolo.data.image_io import IntensityRange, read_image, resize_longest_side
from psyolo.data.split import Split
from psyolo.structures import Detections
from psyolo.utils.file_io import replace_surrogates
from psyolo.utils.text import format_count
from psyolo.visualization.drawing import compute_class_colors
from psyolo.visualization.figure_writer import DPI, FigureWriter

_DISPLAY_SIZE = 1000  # longest side in pixels
_GRID_WIDTH_INCHES = 12.8
_OUTCOME_NAMES = ("true positive", "false positive", "false negative")
_OUTCOME_COLORS = np.array([(0, 0.8, 1), (1, 0.15, 0.15), (1, 0.85, 0)])  # without a red-green pair
_MAX_HEAT_MAP_OPACITY, _MIN_HEAT_MAP_OPACITY = 0.85, 0.35


@dataclass(frozen=True)
class _Panel:
    title: str
    image: np.ndarray
    size: Sequence[int]  # width and height of the boxes' coordinate system
    boxes: np.ndarray
    labels: np.ndarray
    ignored_boxes: np.ndarray = field(default_factory=lambda: np.zeros((0, 4)))
    heat_map: np.ndarray | None = None  # [height, width] from 0 to 1, at any resolution


def draw_labeled_samples(
    writer: FigureWriter, split: Split, split_name: str, intensity_range: IntensityRange | None
) -> None:
    """Draw the ground truth of up to six evenly spaced images of `split`."""
    indices = np.unique(np.linspace(0, len(split) - 1, 6).astype(int))
    panels = [_load_panel(split, i, split.get_image_path(i).name, intensity_range) for i in indices]
    caption = f"Labels of the {split_name} split"
    _draw_grid(writer, f"samples-{split_name}.jpg", caption, panels, split.class_names)


def draw_augmented_batch(
    writer: FigureWriter, split: Split, experiment: Experiment, intensity_range: IntensityRange | None
) -> None:
    """Draw eight training samples of `split`, augmented as `experiment` specifies."""
    augmenter = Augmenter(ImageCache(split, experiment.train.image_size, intensity_range), experiment.augment)
    rng, panels = np.random.default_rng(experiment.train.seed), []
    for index in rng.integers(len(split), size=8).tolist():
        image = np.empty((augmenter.size, augmenter.size, 3), np.uint8)
        panels.append(_Panel("", image, image.shape[:2], *augmenter(index, rng, image, mosaic=True)))
    _draw_grid(writer, "batch.jpg", "Training samples after augmentation", panels, split.class_names, 4)


def draw_side_by_side(
    writer: FigureWriter,
    split: Split,
    detections: Mapping[str, Sequence[Detections]],
    image_indices: Sequence[int],
    intensity_range: IntensityRange | None,
    min_score: float,
) -> None:
    """Draw one figure per image: its ground truth, and each named model's detections above `min_score`."""
    for number, index in enumerate(image_indices, 1):
        panels = [reference := _load_panel(split, index, "labels", intensity_range)]
        for name, model_detections in detections.items():
            boxes, labels = model_detections[index].boxes, model_detections[index].labels
            mask = (model_detections[index].scores > min_score) & (labels >= 0)
            panels.append(_Panel(name, reference.image, reference.size, boxes[mask], labels[mask]))
        caption = f"{split.get_image_path(index).name}: labels, and detections that score over {min_score}"
        _draw_grid(writer, f"side-by-side-{number}.jpg", caption, panels, split.class_names)


def draw_heat_maps(
    writer: FigureWriter,
    split: Split,
    heat_maps: Mapping[str, Sequence[np.ndarray]],
    image_indices: Sequence[int],
    intensity_range: IntensityRange | None,
) -> None:
    """Draw one figure for each of `image_indices`: its ground truth, and each named model's heat map."""
    for index, image_index in enumerate(image_indices):
        panels = [reference := _load_panel(split, image_index, "labels", intensity_range)]
        blank = _Panel("", reference.image, reference.size, reference.boxes[:0], reference.labels[:0])
        panels += [replace(blank, title=name, heat_map=maps[index]) for name, maps in heat_maps.items()]
        image_name = split.get_image_path(image_index).name
        caption = f"{image_name}: labels, and LayerCAM heat maps from 0 (blue) to 1 (red)"
        _draw_grid(writer, f"heat-maps-{index + 1}.jpg", caption, panels, split.class_names)


def draw_worst_images(
    writer: FigureWriter,
    file_name: str,
    caption: str,
    split: Split,
    outcomes: Mapping[int, Sequence[np.ndarray]],
    intensity_range: IntensityRange | None,
) -> None:
    """Draw `outcomes`: by image index, the boxes of true positives, false positives and false negatives."""
    panels = []
    for index, boxes in outcomes.items():
        counts = list(map(len, boxes))
        title = f"{split.get_image_path(index).name}\n{counts[0]} TP, {counts[1]} FP, {counts[2]} FN"
        panel = _load_panel(split, index, title, intensity_range)
        panels.append(replace(panel, boxes=np.vstack(boxes), labels=np.repeat(range(len(boxes)), counts)))
    _draw_grid(writer, file_name, caption, panels, _OUTCOME_NAMES, outcome_colors=_OUTCOME_COLORS)


def _load_panel(split: Split, index: int, title: str, intensity_range: IntensityRange | None) -> _Panel:
    image = resize_longest_side(read_image(split.get_image_path(index), intensity_range), _DISPLAY_SIZE)
    annotations = split[index]
    boxes, labels, is_crowd = annotations.boxes, annotations.labels, annotations.crowd
    ignored_boxes = np.vstack([annotations.ignored_regions, boxes[is_crowd]])
    size = (annotations.width, annotations.height)
    return _Panel(title, image, size, boxes[~is_crowd], labels[~is_crowd], ignored_boxes)


def _draw_grid(
    writer: FigureWriter,
    file_name: str,
    caption: str,
    panels: Sequence[_Panel],
    class_names: Sequence[str],
    column_count: int | None = None,
    outcome_colors: np.ndarray | None = None,
) -> None:
    """Draw `panels`. With `outcome_colors`, their labels are outcomes, and their titles have the counts."""
    colors = compute_class_colors(class_names) if outcome_colors is None else outcome_colors
    column_count = column_count or (3 if len(panels) in (3, 5) else 2)
    width = _GRID_WIDTH_INCHES / column_count
    height = width * min(max(panel.size[1] / panel.size[0] for panel in panels), 1.5) + 0.3
    with writer.open_figure(file_name, caption, len(panels), column_count, (width, height)) as plot:
        for axes, panel in zip(plot.axes, panels, strict=True):
            image = panel.image if panel.heat_map is None else _blend_heat_map(panel.image, panel.heat_map)
            if (scale := width * DPI / image.shape[1]) < 1:  # OpenCV downscales much faster than Matplotlib
                size = [max(round(scale * length), 1) for length in image.shape[1::-1]]
                image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
            axes.imshow(image, extent=(0, panel.size[0], panel.size[1], 0), interpolation="bilinear")
            axes.autoscale(False)
            axes.add_collection(_build_outlines(panel.boxes, edgecolors=colors[panel.labels]))
            axes.add_collection(_build_outlines(panel.ignored_boxes, edgecolors="white", linestyles="dashed"))
            has_count = outcome_colors is None and panel.heat_map is None
            phrases = [panel.title, format_count(len(panel.boxes), "box") if has_count else ""]
            axes.set_title(replace_surrogates(": ".join(filter(None, phrases))))
            axes.set_axis_off()
        labels = np.unique(np.concatenate([panel.labels for panel in panels]))
        handles = {class_names[label]: Patch(color=colors[label]) for label in labels}
        if any(len(panel.ignored_boxes) for panel in panels):
            handles["ignored or crowd"] = Patch(fill=False, linestyle="dashed")
        plot.add_legend(list(handles.values()), list(handles))
        plot.data["classes"] = class_names
        plot.data["panels"] = [
            {"title": panel.title, "size": panel.size, "boxes": panel.boxes.round(1), "labels": panel.labels}
            for panel in panels
        ]


def _blend_heat_map(image: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Return the RGB uint8 `image` under the colors of `heat_map`, which are more opaque where it is high."""
    heat_map = cv2.resize(heat_map, image.shape[1::-1])
    opacity = np.interp(heat_map, (0, 1), (_MIN_HEAT_MAP_OPACITY, _MAX_HEAT_MAP_OPACITY))[..., None]
    colors = matplotlib.colormaps["jet"](heat_map, bytes=True)[..., :3]
    return (opacity * colors + (1 - opacity) * image).astype(np.uint8)


def _build_outlines(boxes: np.ndarray, **style: Any) -> PolyCollection:
    corners = boxes[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
    return PolyCollection(list(corners), facecolors="none", linewidths=0.9, **style)
