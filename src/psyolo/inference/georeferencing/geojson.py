"""The detections of georeferenced views as an RFC 7946 FeatureCollection, with each object once."""

import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from psyolo.inference.georeferencing.alignment import correct_yaws
from psyolo.inference.georeferencing.camera import MIN_DEPRESSION_DEGREES, CameraPose
from psyolo.inference.georeferencing.deduplication import cluster_views
from psyolo.inference.georeferencing.geodesy import wrap_longitudes
from psyolo.inference.georeferencing.views import View
from psyolo.utils.text import format_count

log = logging.getLogger(__name__)

_COORDINATE_DECIMALS = 8  # 1 mm
_FLAT_GROUND_ASSUMPTION = (
    "Photos are projected onto flat ground at camera_height meters below the camera, from the GPS position "
    "and gimbal angles. Expect errors of meters, and more on slopes or for tall objects."
)


def format_geojson(views: Sequence[View], class_names: Sequence[str]) -> str:
    """Return the GeoJSON text, with one line per object."""
    photos = [view for view in views if isinstance(view.georeference, CameraPose)]
    rasters = [view for view in views if not isinstance(view.georeference, CameraPose)]
    members: dict[str, Any] = {"type": "FeatureCollection"}
    if photos:
        photos, yaw_corrections = correct_yaws(photos)
        members |= {"assumption": _FLAT_GROUND_ASSUMPTION, "yaw_corrections": yaw_corrections}
        log.info(_FLAT_GROUND_ASSUMPTION)
        if yaw_corrections:
            log.warning(
                f"The recorded yaw of {format_count(len(yaw_corrections), 'photo')} contradicts the image "
                "features and GPS positions, and was corrected (yaw_corrections in the GeoJSON file)."
            )
    located_views = [view for view in map(_drop_unlocated_boxes, photos + rasters) if len(view.detections)]
    box_count = sum(len(view.detections) for view in located_views)
    if omitted_count := sum(len(view.detections) for view in views) - box_count:
        members["omitted_detection_count"] = omitted_count
        log.warning(
            f"The GeoJSON file omits {format_count(omitted_count, 'detection')} above the horizon or less "
            f"than {MIN_DEPRESSION_DEGREES} degrees below it."
        )
    clusters = cluster_views(located_views)
    if clusters.unaligned_pair_count > clusters.pair_count / 2:
        log.warning(
            f"{clusters.unaligned_pair_count:,} of {clusters.pair_count:,} photo pairs have too few matching "
            "image features and were aligned by their detections, so the object count is less reliable."
        )
    lines = list(map(json.dumps, _iterate_features(located_views, clusters.ids, class_names)))
    log.info(f"GeoJSON: {format_count(len(lines), 'object')} from {format_count(box_count, 'detection')}.")
    return json.dumps(members).removesuffix("}") + ', "features": [\n' + ",\n".join(lines) + "\n]}\n"


def _drop_unlocated_boxes(view: View) -> View:
    is_located = np.isfinite(view.corners).all((1, 2))
    return view if is_located.all() else replace(view, detections=view.detections[is_located])


def _iterate_features(
    views: Sequence[View], cluster_ids: np.ndarray, class_names: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Yield one feature per cluster, from its highest-scoring box that the image border does not truncate."""
    boxes = [(view, row) for view in views for row in range(len(view.detections))]
    keys = [(view.is_truncated[row], -view.detections.scores[row]) for view, row in boxes]
    order = sorted(range(len(boxes)), key=lambda index: (cluster_ids[index], keys[index]))
    for feature_id, (_, indices) in enumerate(itertools.groupby(order, cluster_ids.__getitem__), 1):
        cluster = [boxes[index] for index in indices]
        view, row = cluster[0]
        pose = view.georeference
        properties = {
            "class": class_names[view.detections.labels[row]],
            "score": round(float(view.detections.scores[row]), 5),
            "source": view.file_name,
            "sources": sorted(member.file_name for member, _ in cluster),
            "georeference": "flat ground" if isinstance(pose, CameraPose) else "GeoTIFF",
        } | ({"camera_height": pose.height} if isinstance(pose, CameraPose) else {})
        geometry = build_geometry(view.corners[row])
        yield {"type": "Feature", "id": feature_id, "geometry": geometry, "properties": properties}


def build_geometry(corners: np.ndarray) -> dict[str, Any]:
    """Return convex `corners` [N, 2] as a counterclockwise Polygon, or a MultiPolygon cut at 180 degrees."""
    x, y = wrap_longitudes(corners[:, 0] - corners[0, 0]), corners[:, 1] - corners[0, 1]
    west = wrap_longitudes(corners[0, 0] + x.min())
    ring = np.c_[west + x - x.min(), corners[:, 1]].round(_COORDINATE_DECIMALS)
    ring = ring if x[:-1] @ y[1:] >= x[1:] @ y[:-1] else ring[::-1]  # the shoelace formula
    rings = [ring]
    if ring[:, 0].max() > 180:
        eastern_ring = _clip_ring(ring, 1) - (360, 0)
        rings = [_clip_ring(ring, -1), eastern_ring] if ring[:, 0].min() < 180 else [eastern_ring]
    polygons = [[np.vstack([part, part[0]]).round(_COORDINATE_DECIMALS).tolist()] for part in rings]
    if len(polygons) == 1:
        return {"type": "Polygon", "coordinates": polygons[0]}
    return {"type": "MultiPolygon", "coordinates": polygons}


def _clip_ring(ring: np.ndarray, side: int) -> np.ndarray:
    """Return the part of a convex `ring` west (`side` -1) or east (1) of longitude 180."""
    vertices = []
    for start, end in zip(ring, np.roll(ring, -1, 0), strict=True):
        if side * (start[0] - 180) >= 0:
            vertices.append(start)
        if (start[0] - 180) * (end[0] - 180) < 0:
            vertices.append(start + (end - start) * (180 - start[0]) / (end[0] - start[0]))
    return np.array(vertices)
