"""The entry point for scoring a split's detections."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from psyolo.evaluation import coco, paper, visdrone
from psyolo.evaluation.matching import EvaluationIndex
from psyolo.structures import Annotations, Detections

PROTOCOLS = {"coco": coco.score_split, "visdrone": visdrone.score_split, "paper": paper.score_split}
Metrics = dict[str, dict[str, Any]]  # protocol name -> metric name -> value


def compute_metrics(
    annotations: Sequence[Annotations],
    detections: Sequence[Detections],
    class_names: Sequence[str],
    protocols: Iterable[str] = PROTOCOLS,
) -> Metrics:
    """Score `detections` against `annotations` under each of `protocols`.

    Both sequences have one entry per image, with xyxy boxes in original pixels and labels that index
    `class_names`. Metrics are fractions of 1, or None where there is no ground-truth object.
    """
    if len(annotations) != len(detections):
        raise ValueError(f"`annotations` has {len(annotations)} images, but `detections` {len(detections)}.")
    index = EvaluationIndex(annotations, detections, len(class_names))
    with ThreadPoolExecutor(2) as pool:  # NumPy releases the GIL, and coco takes as long as the other two
        futures = {name: pool.submit(PROTOCOLS[name], index, class_names) for name in protocols}
    return {name: future.result() for name, future in futures.items()}
