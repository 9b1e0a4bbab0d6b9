"""Inference and scoring on a labeled split."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from psyolo.data.image_cache import ImageCache
from psyolo.data.image_io import encode_jpeg, read_image
from psyolo.data.split import Split
from psyolo.errors import UserError
from psyolo.evaluation.curves import compute_truncated_fraction
from psyolo.evaluation.evaluator import Metrics, compute_metrics
from psyolo.inference.config import PREDICTION_DEFAULTS, InferenceConfig
from psyolo.inference.postprocessing import postprocess_predictions
from psyolo.inference.predictor import Predictor
from psyolo.inference.preprocessing import letterbox_images
from psyolo.structures import Detections, Predictions
from psyolo.utils.distributed import SINGLE_PROCESS, DistributedContext
from psyolo.utils.file_io import write_atomic
from psyolo.visualization.drawing import draw_detections

_SAMPLE_IMAGE_COUNT = 6


def load_input_batch(images: ImageCache, indices: tuple[int, ...]) -> Tensor:
    """Return the images `indices`, which have one size, as a backend's input."""
    return torch.as_tensor(letterbox_images([images[index] for index in indices]))


def predict_split(
    predictor: Predictor,
    images: ImageCache,
    distributed: DistributedContext = SINGLE_PROCESS,
    load_batch: Callable[[ImageCache, tuple[int, ...]], Tensor] = load_input_batch,
) -> list[Detections]:
    """Return the detections of each image of `images.split`, with the split's class indices as labels.

    The batches are sharded over the ranks, and every rank returns all results.
    """
    predictor, has_fixed_shape = copy.copy(predictor), predictor.backend.input_shape is not None
    predictor.max_upload_pixels = 0  # resize as the image cache does, on every device
    split, is_uncached = images.split, predictor.config.requires_original_images or has_fixed_shape
    label_map, original_sizes = _match_class_names(predictor, split), split.image_sizes.tolist()
    batch_size = 1 if is_uncached and not has_fixed_shape else predictor.batch_size
    batches = distributed.shard_items(_batch_by_size(images, batch_size))
    local_results: dict[int, Detections] = {}
    intensity_range = predictor.metadata.intensity_range
    for batch in tqdm(
        batches, "Detecting", leave=False, disable=None if distributed.is_main_process else True
    ):
        if is_uncached:
            originals = [read_image(split.get_image_path(i), intensity_range) for i in batch]
            detections = predictor.predict_images(originals)
        else:
            # As tensors, the predictions of every backend have their ties in the same order.
            predictions = Predictions(*map(torch.as_tensor, predictor.backend(load_batch(images, batch))))
            sizes = [original_sizes[i] for i in batch]
            resized_shape = images.image_sizes[batch[0]].tolist()[::-1]
            detections = postprocess_predictions(predictions, resized_shape, sizes, predictor.config)
        local_results.update(zip(batch, detections, strict=True))
    results = dict(item for shard in distributed.all_gather_objects(local_results) for item in shard.items())
    return [replace(results[i], labels=label_map[results[i].labels]) for i in range(len(split))]


def validate_predictor(
    predictor: Predictor, images: ImageCache, distributed: DistributedContext = SINGLE_PROCESS
) -> tuple[Metrics, list[Detections]]:
    """Return the metrics of every protocol on `images.split`, and the detections, on every rank."""
    detections = predict_split(predictor, images, distributed)
    return score_detections(images.split, detections, predictor.config, distributed), detections


def score_detections(
    split: Split, detections: list[Detections], config: InferenceConfig, distributed: DistributedContext
) -> Metrics:
    """Return the metrics of `detections`, which were made with `config`, on every rank."""
    metrics = distributed.run_on_main_process(lambda: compute_metrics(split, detections, split.class_names))
    # `max_detections` can be lower than a protocol's limit. With tiles, it applies to each window instead.
    image_indices = split.compute_image_indices()[~split.is_crowd]
    max_detections = None if config.tile else config.max_detections
    lost_recall = compute_truncated_fraction(image_indices, max_detections) if max_detections else 0
    for protocol_metrics in metrics.values():
        protocol_metrics["recall_lost_to_cap"] = max(protocol_metrics["recall_lost_to_cap"], lost_recall)
    return metrics


def save_sample_images(predictor: Predictor, split: Split, directory: Path) -> None:
    """Write evenly spaced images of `split` to `directory`, with the detections that `predict` would draw."""
    predictor = Predictor(predictor.backend, PREDICTION_DEFAULTS)
    for index in np.unique(np.linspace(0, len(split) - 1, _SAMPLE_IMAGE_COUNT).astype(int)):
        path = split.get_image_path(index)
        image = read_image(path, predictor.metadata.intensity_range)
        annotated_image = draw_detections(image, predictor.predict_image(image), predictor.class_names)
        write_atomic(directory / f"{path.stem}.jpg", encode_jpeg(annotated_image))


def _match_class_names(predictor: Predictor, split: Split) -> np.ndarray:
    """Return the split's label for each of the predictor's labels, matching names case-insensitively."""
    labels = {name.casefold(): label for label, name in enumerate(split.class_names)}
    if labels.keys() != {name.casefold() for name in predictor.class_names}:
        raise UserError(
            f"The weights detect {', '.join(predictor.class_names)}, but the dataset's classes are "
            f"{', '.join(split.class_names)}. Relate them with `class_map` of eval, or fine-tune the weights."
        )
    return np.array([labels[name.casefold()] for name in predictor.class_names])


def _batch_by_size(images: ImageCache, batch_size: int) -> list[tuple[int, ...]]:
    """Return batches of the indices of images that have the same size after resizing."""
    groups = defaultdict(list)
    for index, size in enumerate(images.image_sizes.tolist()):
        groups[tuple(size)].append(index)
    return [batch for indices in groups.values() for batch in itertools.batched(indices, batch_size)]
