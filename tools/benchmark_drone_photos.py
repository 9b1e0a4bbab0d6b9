"""Measure the position errors of real drone photos, and the object counts of simulated flights.

python -m tools.benchmark_drone_photos [PHOTO_DIRECTORY]
"""

import argparse
import functools
import itertools
import time

import numpy as np

from psyolo.data.image_io import read_image
from psyolo.inference.georeferencing.alignment import (
    align_by_features,
    convert_to_points,
    correct_yaws,
    extract_features,
)
from psyolo.inference.georeferencing.camera import read_camera_pose
from psyolo.inference.georeferencing.deduplication import cluster_views
from psyolo.inference.georeferencing.views import ImageFeatures, View
from psyolo.inference.sources import find_files
from tests.support.factories import make_detections
from tests.support.flights import simulate_flight

FLIGHTS = {
    "90% recall": {},
    "40% recall": {"recall": 0.4},
    "one line's yaw off by 180 degrees": {"yaw_errors": dict.fromkeys(range(5, 10), 180)},
    "no image features": {"feature_count": 0},
    "90% recall, 100 photos": {"line_count": 10, "photos_per_line": 10},
    "90% recall, 400 photos": {"line_count": 20, "photos_per_line": 20},
}


def report_position_errors(directory: str) -> None:
    """Print the distance between the two ground positions of each feature that two photos have in common."""
    photos, detections = [], make_detections([[0, 0, 1, 1]], [1])  # so that every photo's yaw is checked
    for path in find_files(directory):
        pose, features = read_camera_pose(path), extract_features(read_image(path))
        photos.append(
            View(path.name, pose.image_size, pose, detections, functools.partial(ImageFeatures, *features))
        )
    corrected_photos, corrections = correct_yaws(photos)
    print(f"Yaw corrections: {corrections}")
    for name, views in (("Recorded poses", photos), ("Corrected yaw", corrected_photos)):
        errors, aligned_errors = [], []
        for source, target in itertools.combinations(views, 2):
            origin = source.georeference.position
            is_near = (
                abs(convert_to_points(target.georeference.position, origin)) < source.georeference.height
            )
            if is_near and (alignment := align_by_features(source, target, origin)):
                sources, targets = alignment.source_points, alignment.target_points
                errors.append(np.abs(sources - targets))
                half = alignment._replace(source_points=sources[::2], target_points=targets[::2])
                aligned_errors.append(np.abs(half.map_points(sources[1::2]) - targets[1::2]))
        for stage, values in (("before", errors), ("after", aligned_errors)):
            median, tail = np.percentile(np.concatenate(values), [50, 95])
            print(f"{name}, {stage} aligning {len(values)} pairs: median {median:.2f} m, 95% {tail:.2f} m")


def report_counts() -> None:
    """Print the counts of each simulated flight. A wrong join adds one more car to an object."""
    print(
        "| Flight | Boxes | Cars | Counted | Wrong joins | CPU seconds per photo |\n|---|---|---|---|---|---|"
    )
    for name, options in FLIGHTS.items():
        views, car_indices, _ = simulate_flight(seed=100, **options)
        start_time = time.process_time()
        cluster_ids = cluster_views(correct_yaws(views)[0]).ids
        seconds, count = (time.process_time() - start_time) / len(views), len(set(cluster_ids))
        wrong_count = len(set(zip(cluster_ids, car_indices, strict=True))) - count
        print(
            f"| {name} | {len(car_indices):,} | {len(set(car_indices)):,} | {count:,} | "
            f"{wrong_count} | {seconds:.2f} |"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", help="overlapping photos with a pose")
    if directory := parser.parse_args().directory:
        report_position_errors(directory)
    report_counts()
