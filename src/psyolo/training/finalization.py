"""The last step of a run: prediction thresholds in its weights, final metrics and sample images."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import torch

from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.checkpoint.training_state import TrainingHistory
from psyolo.checkpoint.weights import Weights
from psyolo.data.image_cache import ImageCache
from psyolo.data.split import Split
from psyolo.errors import UserError
from psyolo.evaluation.evaluator import Metrics
from psyolo.inference.calibration import calibrate_metadata
from psyolo.inference.validation import save_sample_images, validate_predictor
from psyolo.training.validator import build_validation_predictor
from psyolo.utils.file_io import check_output_paths, write_json


def check_final_outputs(directory: RunDirectory, train_split: Split, val_split: Split) -> None:
    """Raise UserError if a sample image or the `finished` marker would replace a file that is not the run's.

    `RunDirectory.acquire_lock` guards the files that the epochs write.
    """
    image_paths = [*train_split.iterate_image_paths(), *val_split.iterate_image_paths()]
    if _contains_any(directory.sample_images_path, image_paths):
        raise UserError(
            f"{directory.sample_images_path} holds images of the dataset, and the run would write its sample "
            "images there. Choose another `out`."
        )
    sample_paths = {
        directory.sample_images_path / f"{path.stem}.jpg" for path in val_split.iterate_image_paths()
    }
    existing_paths = sorted(filter(Path.exists, [*sample_paths, directory.finished_path]))
    check_output_paths(image_paths, existing_paths, lambda path: directory.is_in_use())


def finalize_run(
    directory: RunDirectory,
    history: TrainingHistory,
    train_split: Split,
    val_images: ImageCache,
    device: torch.device,
) -> Metrics:
    """Calibrate the best and last weights, write sample images, and return the best ones' float32 metrics."""
    best = _calibrate_weights(directory.best_path, train_split, val_images, device)
    last = best
    if history.best_epoch != len(history.rows):
        last = _calibrate_weights(directory.last_path, train_split, val_images, device)
    predictor = build_validation_predictor(best.build_model(), best.metadata, device)
    save_sample_images(predictor, val_images.split, directory.sample_images_path)
    best.save(directory.best_path)
    last.save(directory.last_path)
    if device.type != "cuda":  # the epochs were validated in float32 already
        return history.best_metrics
    metrics = validate_predictor(predictor, val_images)[0]
    write_json(directory.metrics_path, metrics)
    return metrics


def _calibrate_weights(
    path: Path, train_split: Split, val_images: ImageCache, device: torch.device
) -> Weights:
    weights = Weights.read(path)
    predictor = build_validation_predictor(weights.build_model(), weights.metadata, device)
    return replace(weights, metadata=calibrate_metadata(predictor, val_images, train_split))


def _contains_any(directory: Path, paths: Iterable[Path]) -> bool:
    return directory.is_dir() and any(map(directory.samefile, {path.parent for path in paths}))
