"""`psyolo.evaluate`. PyTorch is imported only to run a model, not to score a detections file."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psyolo.data import detection_files
from psyolo.data.formats.base import DatasetReader
from psyolo.data.formats.discovery import open_dataset
from psyolo.data.split import ClassMapping, Split
from psyolo.errors import UserError, format_suggestion
from psyolo.evaluation.evaluator import Metrics, compute_metrics
from psyolo.inference.config import (
    DEFAULT_MIN_SCORE,
    DEFAULT_NMS_IOU,
    InferenceConfig,
    apply_inference_options,
)
from psyolo.structures import Detections
from psyolo.utils.file_io import check_output_paths
from psyolo.utils.launch import is_main_process

if TYPE_CHECKING:
    from psyolo.checkpoint.weights import ModelMetadata
    from psyolo.inference.model_source import FileSource

logger = logging.getLogger(__name__)


def evaluate(
    weights: str | Path | None = None,
    data: str | Path | None = None,
    *,
    detections: str | Path | None = None,
    split: str | None = None,
    class_map: ClassMapping | None = None,
    save_coco: str | Path | None = None,
    save_visdrone: str | Path | None = None,
    **options: Any,
) -> Metrics:
    """Score a model, or a detections file, on one split of a dataset.

    Args:
        weights: A weights file, a run directory (its best weights), an export or a pretrained model's name.
        data: The dataset's directory or description file.
        detections: COCO results or a whole COCO file, or a directory of VisDrone or YOLO text files, to score
            instead of `weights`.
        split: The name of the split; by default val, or all images of a dataset without splits.
        class_map: New names for classes of the model and of the dataset, such as {"van": "car", "bus": None}.
            Classes with one name are merged, and None drops a class.
        save_coco: A JSON file to write the detections to, as COCO results.
        save_visdrone: A directory to write the detections to, as VisDrone result files.
        **options: `weather`, and the keyword arguments of `psyolo.load`. Their defaults are those of
            InferenceConfig here: `min_score` 0.001, per-class NMS at 0.7, 500 detections, no tiles and fp32.

    Returns:
        The metrics of each protocol (coco, visdrone and paper), as fractions of 1.
    """
    if data is None or (weights is None) == (detections is None):
        raise UserError("Pass `data`, and either weights or `detections`.")
    if detections is not None and options:
        raise UserError(f"`{'`, `'.join(options)}`: only for weights. `detections` are scored unchanged.")
    dataset, source = open_dataset(data), None
    if weights is not None:
        from psyolo.inference.model_source import (
            PREDICTOR_SOURCE_TYPES,
            resolve_model_source,
            select_default_split,
        )

        source = resolve_model_source(weights, PREDICTOR_SOURCE_TYPES)
        split = split or select_default_split(dataset, [source])
    if (split := split or dataset.default_split) == "default":
        logger.info(
            "The dataset has no splits, so all images are scored. `split` val scores a held-out part."
        )
    ground_truth = dataset.read_split(split, require_images=source is not None)
    input_paths = [weights, source.path if source else None, detections, options.get("config")]
    input_paths += dataset.list_source_paths()
    output_paths = [save_coco]
    if save_visdrone is not None:
        if detections is not None and Path(detections).is_dir():
            input_paths += Path(detections).iterdir()
        detection_files.check_results_directory(Path(save_visdrone), ground_truth)
        output_paths += detection_files.list_visdrone_result_paths(Path(save_visdrone), ground_truth)
    check_output_paths(input_paths, output_paths, detection_files.is_saved_results)
    logger.info(f"{split}: {ground_truth.format_summary()}")

    if source is not None:
        ground_truth, metrics, results = _evaluate_model(source, dataset, ground_truth, class_map, **options)
    else:
        results = detection_files.read_detections(Path(detections or ""), ground_truth, class_map)
        ground_truth = ground_truth.map_classes(class_map) if class_map else ground_truth
        metrics = compute_metrics(ground_truth, results, ground_truth.class_names)
    if save_coco is not None and is_main_process():
        detection_files.write_coco_results(Path(save_coco), ground_truth, results)
    if save_visdrone is not None and is_main_process():
        detection_files.write_visdrone_results(Path(save_visdrone), ground_truth, results)
    return metrics


def _evaluate_model(
    source: "FileSource",
    dataset: DatasetReader,
    split: Split,
    class_map: ClassMapping | None,
    weather: str | None = None,
    device: str = "auto",
    config: str | Path | None = None,
    **options: Any,
) -> tuple[Split, Metrics, list[Detections]]:
    """Return `split` with the classes that were scored, its metrics and its detections."""
    from psyolo.backends.class_mapping import ClassMappedBackend
    from psyolo.config.loader import load_user_module
    from psyolo.data.image_cache import ImageCache
    from psyolo.data.transforms.albumentations import WeatherAugmentedImages
    from psyolo.inference.model_source import ExportSource
    from psyolo.inference.predictor import Predictor, build_predictor
    from psyolo.inference.validation import validate_predictor
    from psyolo.utils.distributed import init_distributed
    from psyolo.utils.host import disable_malloc_trim

    distributed, inference_config = init_distributed(), apply_inference_options(InferenceConfig(), options)
    if weather and inference_config.requires_original_images:
        raise UserError("`weather` is applied after resizing, so it excludes `tile` and `image_size` auto.")
    if config is not None:
        load_user_module(Path(config))
    disable_malloc_trim()
    device = device if isinstance(source, ExportSource) else str(distributed.resolve_device(device))
    predictor = build_predictor(source, inference_config, device)
    if weather and predictor.backend.input_shape:
        raise UserError("`weather` is applied after resizing, so it excludes an export with a fixed shape.")
    if predictor.backend.embedded_nms:
        logger.warning("The export has NMS inside, so its AP is not comparable with one at the defaults.")
    else:
        logger.info(_format_thresholds(predictor.metadata, predictor.backend.requires_nms))
    if class_map:
        _check_class_map(class_map, [*predictor.class_names, *split.class_names])
        split = split.map_classes(class_map)
        predictor = Predictor(
            ClassMappedBackend(predictor.backend, class_map, split.class_names), inference_config
        )
    elif len(split.class_names) < len(predictor.class_names) and dataset.train_source_name:
        split = split.remap_classes(dataset.read_split(dataset.train_source_name, require_images=False))
    cache_arguments = split, predictor.image_size, predictor.metadata.intensity_range
    images = WeatherAugmentedImages(*cache_arguments, weather) if weather else ImageCache(*cache_arguments)
    if not (inference_config.requires_original_images or predictor.backend.input_shape):
        images.populate_cache()
    metrics, detections = validate_predictor(predictor, images, distributed)
    if weather:
        metrics = {protocol: values | {"weather": weather} for protocol, values in metrics.items()}
    return split, metrics, detections


def _check_class_map(class_map: ClassMapping, class_names: list[str]) -> None:
    for name in class_map:
        if name.casefold() not in map(str.casefold, class_names):
            raise UserError(
                f"`class_map` has '{name}', which is a class of neither the weights nor the dataset. "
                + format_suggestion(name, dict.fromkeys(class_names))
            )


def _format_thresholds(metadata: "ModelMetadata", requires_nms: bool) -> str:
    origin = "the best F1 on its val split" if metadata.min_score else "defaults; the weights record none"
    nms = f"with NMS at {metadata.nms_iou or DEFAULT_NMS_IOU:g}" if requires_nms else "without NMS"
    min_score = metadata.min_score or DEFAULT_MIN_SCORE
    return f"Recommended confidence for prediction: {min_score:g}, {nms} ({origin})"
