"""Greedy IoU matching of detections to ground truth, vectorized over all images and classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from psyolo.ops.boxes_numpy import compute_box_sizes, compute_intersections
from psyolo.ops.ragged import argsort_stable, compute_group_ranks, expand_group_sizes
from psyolo.structures import Annotations, Detections

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
IOU_50_INDEX, IOU_75_INDEX = 0, 5
# The candidate search tolerates rounding errors. Each protocol then applies its exact thresholds.
_CANDIDATE_TOLERANCE = 0.01
_UNMATCHED = np.iinfo(np.int64).max  # above every detection index


@dataclass(frozen=True)
class FlatBoxes:
    """The boxes of all images of a split, concatenated."""

    xyxy: np.ndarray  # [N, 4] float64
    image_indices: np.ndarray  # [N]
    labels: np.ndarray  # [N]


@dataclass(frozen=True)
class MatchPairs:
    """Pairs of a detection and a ground-truth object of the same image and class.

    Sorted by detection index, then by descending IoU, then by descending object index.
    """

    detection_indices: np.ndarray  # [pairs], into EvaluationIndex.sorted_detections
    object_indices: np.ndarray  # [pairs], into EvaluationIndex.ground_truth
    iou: np.ndarray  # [pairs]; for a crowd, the intersection over the detection's area

    def __getitem__(self, key: np.ndarray | slice) -> "MatchPairs":
        if isinstance(key, np.ndarray) and key.dtype == bool:
            key = key.nonzero()[0]  # several times faster than three lookups by mask
        return MatchPairs(self.detection_indices[key], self.object_indices[key], self.iou[key])


class EvaluationIndex:
    """A split's ground truth and detections as flat arrays, with the pairs that can match.

    `annotations` and `detections` have one entry per image. Detections with label -1 are not scored.

    Attributes:
        ground_truth, is_crowd: all objects, in image order.
        object_areas: [objects], the areas that decide COCO's size class.
        input_detections: all detections, in the order provided.
        score_order: indices of the scored `input_detections`, by descending score. Ties are in the order
            of COCO image ids, as in pycocotools, and otherwise keep their order.
        sorted_detections, scores: the scored detections by class, then in `score_order`. A detection with
            a smaller index is matched first, and comes first on its class's precision-recall curve.
        input_indices: the index in `input_detections` of each of `sorted_detections`.
        class_offsets: [num_classes + 1], where each class starts in `sorted_detections`.
        candidates: every pair with an IoU of about 0.5 or more.
    """

    def __init__(
        self, annotations: Sequence[Annotations], detections: Sequence[Detections], num_classes: int
    ) -> None:
        self.annotations = list(annotations)
        self.num_classes = num_classes
        exact_boxes = [
            image.boxes if image.exact_boxes is None else image.exact_boxes for image in self.annotations
        ]
        self.ground_truth = _flatten_boxes(self.annotations, exact_boxes)
        areas = np.concatenate(
            [
                np.full(len(image.labels), np.nan) if image.areas is None else image.areas
                for image in self.annotations
            ]
        )
        self.object_areas = np.where(np.isnan(areas), compute_box_areas(self.ground_truth.xyxy), areas)
        self.is_crowd = np.concatenate([image.crowd for image in self.annotations])

        self.input_detections = flat = _flatten_boxes(detections, [image.boxes for image in detections])
        scores = np.concatenate([image.scores for image in detections])
        order = np.arange(len(scores))
        if None not in (image_ids := [image.image_id for image in self.annotations]):
            order = argsort_stable(np.unique(np.array(image_ids), return_inverse=True)[1][flat.image_indices])
        order = order[_argsort_descending(scores[order])]
        self.score_order = order = order[flat.labels[order] >= 0]
        self.input_indices = order = order[argsort_stable(flat.labels[order])]
        boxes, self.scores = flat.xyxy.take(order, 0), scores[order]
        self.sorted_detections = FlatBoxes(boxes, flat.image_indices[order], flat.labels[order])
        self.class_offsets = np.searchsorted(self.sorted_detections.labels, np.arange(num_classes + 1))
        self.candidates = self._find_candidates()

    @cached_property
    def group_ranks(self) -> np.ndarray:
        """The rank [detections] of each of `sorted_detections` within its image and class."""
        return compute_group_ranks(self.compute_group_ids(self.sorted_detections))

    def compute_group_ids(self, boxes: FlatBoxes) -> np.ndarray:
        """Return an integer [N] that identifies the (image, class) group of each box."""
        return boxes.image_indices * self.num_classes + boxes.labels

    def count_objects_by_class(self, selection: np.ndarray) -> np.ndarray:
        """Count [num_classes] the objects in `selection`, a mask or indices into `ground_truth`."""
        return np.bincount(self.ground_truth.labels[selection], minlength=self.num_classes)

    def compute_class_slices(self, detection_indices: np.ndarray) -> list[slice]:
        """Return the slice of each class within the ascending array `detection_indices`."""
        return [slice(*ends) for ends in pairwise(detection_indices.searchsorted(self.class_offsets))]

    def _find_candidates(self) -> MatchPairs:
        """Search for detection centers inside each object, which an IoU of 0.5 or more implies."""
        boxes, object_boxes = self.sorted_detections.xyxy, self.ground_truth.xyxy
        max_extent = np.abs(object_boxes).max(initial=0) + 1
        center_x, center_y = (boxes[:, 0] + boxes[:, 2]) / 2, (boxes[:, 1] + boxes[:, 3]) / 2
        # Offset each group along x, so that one sorted array serves all images and classes.
        keys = self.compute_group_ids(self.sorted_detections) * (2 * max_extent)
        keys += center_x.clip(-max_extent, max_extent)
        order = keys.argsort()
        keys, origins = keys[order], self.compute_group_ids(self.ground_truth) * (2 * max_extent)
        starts = keys.searchsorted(origins + object_boxes[:, 0] - _CANDIDATE_TOLERANCE)
        stops = keys.searchsorted(origins + object_boxes[:, 2] + _CANDIDATE_TOLERANCE)
        objects, positions = expand_group_sizes(stops - starts)
        positions += starts[objects]
        top, bottom = object_boxes[:, 1] - _CANDIDATE_TOLERANCE, object_boxes[:, 3] + _CANDIDATE_TOLERANCE
        y = center_y[order][positions]
        rows = np.flatnonzero((y >= top[objects]) & (y <= bottom[objects]))
        detections, objects = order[positions[rows]], objects[rows]

        iou = compute_coco_iou(
            boxes.take(detections, 0), object_boxes.take(objects, 0), self.is_crowd[objects]
        )
        pairs = MatchPairs(detections, objects, iou)[iou >= 0.5 - _CANDIDATE_TOLERANCE]
        pairs = pairs[::-1]  # by descending object index, which both stable sorts preserve
        pairs = pairs[_argsort_descending(pairs.iou)]
        return pairs[argsort_stable(pairs.detection_indices)]


def _argsort_descending(values: np.ndarray) -> np.ndarray:
    """Return `(-values).argsort(kind="stable")`, using NumPy's unstable SIMD sorts, which are faster."""
    order = (-values).argsort()
    sorted_values = values[order]
    ranks = np.concatenate([[0], (sorted_values[1:] != sorted_values[:-1]).cumsum()])
    return np.sort((ranks << 32) | order) & 0xFFFF_FFFF  # by rank, then by index


def compute_box_areas(xyxy: np.ndarray) -> np.ndarray:
    """Return the areas [N] from the widths and heights that a file states, without rounding errors."""
    widths, heights = compute_box_sizes(xyxy)
    return widths * heights


def compute_coco_iou(boxes: np.ndarray, object_boxes: np.ndarray, is_crowd: np.ndarray) -> np.ndarray:
    """Return the IoU [N] with the floating-point operations of pycocotools, whose rounding decides a tie."""
    intersection, areas = compute_intersections(boxes, object_boxes), compute_box_areas(boxes)
    union = np.where(is_crowd, areas, areas + compute_box_areas(object_boxes) - intersection)
    return np.divide(intersection, union, out=np.zeros_like(union), where=(intersection > 0) & (union > 0))


def _flatten_boxes(
    images: Sequence[Annotations] | Sequence[Detections], boxes: list[np.ndarray]
) -> FlatBoxes:
    return FlatBoxes(
        np.concatenate(boxes, dtype=np.float64),
        np.repeat(np.arange(len(images)), [len(image.labels) for image in images]),
        np.concatenate([image.labels for image in images]),
    )


def match_detections(
    pairs: MatchPairs,
    iou_threshold: float | np.float32,
    is_ignored: np.ndarray,
    is_crowd: np.ndarray,
    *,
    allow_rematch: bool = True,
) -> MatchPairs:
    """Match each detection, in index order, to the unmatched object with the highest IoU.

    `is_ignored` [objects] marks objects that match only if no other does, and `is_crowd` [objects] those
    that match any number of detections. Without `allow_rematch`, a detection whose best object is already
    matched stays unmatched. Returns the matched subset of `pairs`.

    The loop is deferred acceptance (Gale-Shapley): all detections propose at once, and each object keeps
    the lowest index. With one priority order for all objects, that equals sequential greedy matching.
    """
    pairs = pairs[pairs.iou >= iou_threshold]
    if (is_low_priority := is_ignored[pairs.object_indices]).any():
        pairs = pairs[(2 * pairs.detection_indices + is_low_priority).argsort(kind="stable")]
    matched_detection = np.full(len(is_crowd), _UNMATCHED)
    while True:
        detections, objects = pairs.detection_indices, pairs.object_indices
        is_best = np.ones(len(detections), bool)
        is_best[1:] = detections[1:] != detections[:-1]
        proposals = (is_best & ~is_crowd[objects]).nonzero()[0]
        np.minimum.at(matched_detection, objects[proposals], detections[proposals])
        is_available = detections <= matched_detection[objects]
        if not allow_rematch or not (is_best & ~is_available).any():
            return pairs[is_best & is_available]
        pairs = pairs[is_available]


def match_with_each_ignore_mask(
    pairs: MatchPairs, iou_threshold: float, ignore_masks: Sequence[np.ndarray], is_crowd: np.ndarray
) -> list[MatchPairs]:
    """Return `match_detections` for each of `ignore_masks` [objects].

    A mask matters only to a detection that can match several objects. Those objects are few, so the pairs
    of all others are matched once.
    """
    pairs = pairs[pairs.iou >= iou_threshold]
    repeated_rows = np.flatnonzero(np.diff(pairs.detection_indices) == 0)
    is_ambiguous = np.zeros(len(is_crowd), bool)
    is_ambiguous[pairs.object_indices[np.concatenate([repeated_rows, repeated_rows + 1])]] = True
    has_ambiguous_object = is_ambiguous[pairs.object_indices]
    common = match_detections(pairs[~has_ambiguous_object], iou_threshold, is_crowd, is_crowd)
    ambiguous_pairs, results = pairs[has_ambiguous_object], []
    for is_ignored in ignore_masks:
        matches = match_detections(ambiguous_pairs, iou_threshold, is_ignored, is_crowd)
        merged = MatchPairs(
            *map(np.concatenate, zip(vars(common).values(), vars(matches).values(), strict=True))
        )
        results.append(merged[merged.detection_indices.argsort(kind="stable")])
    return results
