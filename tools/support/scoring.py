"""psyolo's side of the scoring benchmark. It runs in a new process, whose allocator is untuned."""

import psyolo
from support.timing import measure_median_seconds


def time_evaluate(ground_truth_path: str, detections_path: str) -> float:
    """Return the seconds of a whole `psyolo.evaluate` call, with all three protocols."""
    return measure_median_seconds(
        lambda: psyolo.evaluate(detections=detections_path, data=ground_truth_path), 1
    )
