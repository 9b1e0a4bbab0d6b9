"""`psyolo demo`: a training run of about a minute on synthetic data."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from platformdirs import user_cache_path

from psyolo.api.train import train
from psyolo.data.synthetic import write_synthetic_dataset
from psyolo.evaluation.evaluator import Metrics

logger = logging.getLogger(__name__)


def run_demo(out: Path | None, overrides: Mapping[str, Any]) -> Metrics:
    """Generate street scenes in the cache directory, and train the `demo` config on them into `out`."""
    dataset_root = user_cache_path("psyolo") / "demo-scenes"
    logger.info(f"Generating street scenes in {dataset_root}")
    write_synthetic_dataset(dataset_root, train_count=400, val_count=40)
    return train("demo", dataset_root, out, overrides=overrides)
