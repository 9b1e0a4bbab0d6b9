"""Counts of the tracks of one sequence: unique, over lines and in zones."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from psyolo.inference.tracking.camera_motion import CameraMotion, transform_points
from psyolo.inference.tracking.regions import Regions
from psyolo.structures import Detections

# A center is on one side of a line once it is this far from it, so that jitter crosses nothing.
_MARGIN_FRACTION, _MIN_MARGIN_PIXELS = 0.25, 3.0

type ClassCounts = dict[str, int]  # by class name, without zeros


class Counts(TypedDict):
    frames: int
    scene_cuts: int
    objects: ClassCounts
    lines: dict[str, dict[str, ClassCounts]]  # by name, then direction
    zones: dict[str, ClassCounts]


class TrackCounter:
    """Counts each track under the class with its highest score sum. Only active tracks take memory."""

    def __init__(
        self, class_names: Sequence[str], lines: Regions, zones: Regions, follow_ground: bool
    ) -> None:
        self._class_names, self._lines, self._zones = class_names, lines, zones
        self._follow_ground, self._to_frame = follow_ground, np.eye(2, 3)
        self._frame_count = self._scene_count = 0
        dtype = [
            ("id", np.int64),
            ("class_scores", np.float64, (len(class_names),)),
            ("line_positions", np.float64, (len(lines), 2)),  # the last outside the margin, or zeros
            ("events", np.int64, (1 + 2 * len(lines) + len(zones),)),  # seen, crossings, zone visits
        ]
        self._tracks = np.zeros(0, dtype)  # by ascending ID
        self._ended_events = np.zeros((len(class_names), self._tracks["events"].shape[1]), np.int64)

    def update_counts(self, detections: Detections, active_ids: np.ndarray, motion: CameraMotion) -> None:
        """Add the tracked boxes of one frame. A track that is not in `active_ids` has ended."""
        assert detections.track_ids is not None
        self._frame_count, self._scene_count = self._frame_count + 1, self._scene_count + motion.is_cut
        if self._follow_ground:
            previous = np.vstack([self._to_frame, [0, 0, 1]])
            self._to_frame = np.eye(2, 3) if motion.is_cut else motion.matrix @ previous
        is_active = np.isin(self._tracks["id"], active_ids)
        self._ended_events += self._sum_events(self._tracks[~is_active])
        tracks = np.zeros(len(active_ids), self._tracks.dtype)
        tracks["id"] = np.sort(active_ids)
        tracks[tracks["id"].searchsorted(self._tracks["id"][is_active])] = self._tracks[is_active]
        self._tracks = tracks

        is_tracked = detections.track_ids > 0
        rows, boxes = (
            tracks["id"].searchsorted(detections.track_ids[is_tracked]),
            detections.boxes[is_tracked],
        )
        tracks["class_scores"][rows, detections.labels[is_tracked]] += detections.scores[is_tracked]
        tracks["events"][rows, 0] = 1
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        margins = np.maximum(_MARGIN_FRACTION * (boxes[:, 2:] - boxes[:, :2]).mean(1), _MIN_MARGIN_PIXELS)
        for index, line in enumerate(self._lines.values()):
            positions = _project_onto_line(centers, transform_points(line, self._to_frame))
            is_clear = abs(positions[:, 1]) > margins
            self._count_crossings(index, rows[is_clear], positions[is_clear])
        for column, zone in enumerate(self._zones.values(), 1 + 2 * len(self._lines)):
            tracks["events"][rows, column] |= is_inside_polygon(
                centers, transform_points(zone, self._to_frame)
            )

    def get_counts(self) -> Counts:
        """Return the counts so far. An active track can still change its class."""
        columns = (
            {name: count for name, count in zip(self._class_names, column, strict=True) if count}
            for column in self._compute_totals().T.tolist()
        )
        return {
            "frames": self._frame_count,
            "scene_cuts": max(self._scene_count - 1, 0),
            "objects": next(columns),
            "lines": {
                name: {direction: next(columns) for direction in _name_directions(line)}
                for name, line in self._lines.items()
            },
            "zones": {name: next(columns) for name in self._zones},
        }

    def list_regions(self) -> list[tuple[str, np.ndarray]]:
        """Return a caption with the running totals, and the points in the current frame, of each region."""
        if not self._lines and not self._zones:
            return []
        points = [*self._lines.values(), *self._zones.values()]
        return [
            (caption, transform_points(region, self._to_frame))
            for caption, region in zip(format_region_counts(self.get_counts()), points, strict=True)
        ]

    def _count_crossings(self, line_index: int, rows: np.ndarray, positions: np.ndarray) -> None:
        previous = self._tracks["line_positions"][rows, line_index]
        self._tracks["line_positions"][rows, line_index] = positions
        has_switched = previous[:, 1] * positions[:, 1] < 0
        rows, start, end = rows[has_switched], previous[has_switched], positions[has_switched]
        fractions = start[:, 0] + (end[:, 0] - start[:, 0]) * start[:, 1] / (start[:, 1] - end[:, 1])
        columns = 1 + 2 * line_index + (end[:, 1] < 0)
        self._tracks["events"][rows, columns] += (fractions >= 0) & (fractions <= 1)

    def _compute_totals(self) -> np.ndarray:
        return self._ended_events + self._sum_events(self._tracks)

    def _sum_events(self, tracks: np.ndarray) -> np.ndarray:
        totals = np.zeros_like(self._ended_events)
        np.add.at(totals, tracks["class_scores"].argmax(1), tracks["events"])
        return totals


def _project_onto_line(points: np.ndarray, line: np.ndarray) -> np.ndarray:
    """Return [N, 2]: the position along `line`, from 0 to 1, and the signed distance from it in pixels."""
    x, y = line[1] - line[0]
    length = np.hypot(x, y)
    return (points - line[0]) @ np.array([[x / length, -y], [y / length, x]]) / length


def _name_directions(line: np.ndarray) -> tuple[str, str]:
    """Return the directions in the image of a crossing to the positive and to the negative side of `line`."""
    x, y = line[1] - line[0]
    if abs(x) >= abs(y):
        return ("down", "up") if x > 0 else ("up", "down")
    return ("left", "right") if y > 0 else ("right", "left")


def is_inside_polygon(points: np.ndarray, polygon: np.ndarray) -> np.ndarray:
    """Return whether each of `points` [N, 2] is inside `polygon` [vertices, 2], by the even-odd rule."""
    (x1, y1), (x2, y2), (x, y) = polygon.T, np.roll(polygon, -1, 0).T, points.T[..., None]
    is_left_of_edge = ((x2 - x1) * (y - y1) - (x - x1) * (y2 - y1)) * np.sign(y2 - y1) > 0
    return (((y1 > y) != (y2 > y)) & is_left_of_edge).sum(1) % 2 == 1


def format_region_counts(counts: Counts) -> list[str]:
    """Return the totals of each line, then of each zone, such as "gate: 3 down, 1 up" and "lot: 7"."""
    lines = [
        f"{name}: "
        + ", ".join(f"{sum(by_class.values())} {direction}" for direction, by_class in line.items())
        for name, line in counts["lines"].items()
    ]
    return lines + [f"{name}: {sum(by_class.values())}" for name, by_class in counts["zones"].items()]
