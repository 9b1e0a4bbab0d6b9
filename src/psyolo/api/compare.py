"""`psyolo.compare`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from psyolo.analysis.comparison import DEFAULT_RESAMPLE_COUNT, check_resample_count, compare_sources
from psyolo.analysis.detection_cache import get_detections, open_source_dataset, resolve_named_sources
from psyolo.config.loader import load_user_module
from psyolo.errors import UserError
from psyolo.evaluation.matching import EvaluationIndex
from psyolo.inference.model_source import DetectionsSource, RunSource, select_default_split

logger = logging.getLogger(__name__)


def compare(
    runs: Sequence[str | Path],
    data: str | Path | None = None,
    *,
    split: str | None = None,
    last: bool = False,
    resamples: int = DEFAULT_RESAMPLE_COUNT,
    config: str | Path | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Compare each model with the first, with 95% confidence intervals over images and over seeds.

    Args:
        runs: Run directories, weights, exports or detection files. Seeds of one config are pooled.
        data: The dataset. The default is the one that the first run was trained on.
        split: The split to score. The default is val.
        last: Use each run's last weights instead of its best.
        resamples: The number of bootstrap resamples, from 100 to 20,000.
        config: A Python file that registers the custom components of the weights.
        device: auto, cpu, cuda, cuda:N or mps.

    Returns:
        The report: scores as fractions of 1 under "groups", and their differences under "comparisons".
    """
    if isinstance(runs, str) or len(runs) < 2:
        raise UserError("Pass at least two run directories, weights, exports or detection files to compare.")
    check_resample_count(resamples)
    if config is not None:
        load_user_module(Path(config))
    sources = resolve_named_sources(runs, use_last=last)
    dataset = open_source_dataset(sources.values(), data)
    split = split or select_default_split(dataset, sources.values())
    requires_images = not all(isinstance(source, DetectionsSource) for source in sources.values())
    ground_truth = dataset.read_split_with_train_classes(split, require_images=requires_images)
    logger.info(f"{split}: {ground_truth.format_summary()}")

    indexes = {}
    for name, source in sources.items():
        detections = get_detections(source, ground_truth, split, device)
        indexes[name] = EvaluationIndex(ground_truth, detections, len(ground_truth.class_names))
    run_sources = [source for source in sources.values() if isinstance(source, RunSource)]
    return {
        "data": str(dataset.root),
        "split": split,
        "images": len(ground_truth),
        "resamples": resamples,
        "selected_on_val": any(source.path == source.run_directory.best_path for source in run_sources),
        **compare_sources(sources, indexes, resamples),
    }
