"""`psyolo.export`."""

import itertools
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pydantic

from psyolo.api.evaluate import evaluate
from psyolo.backends import conversion
from psyolo.backends.base import EXPORT_FORMATS, find_export_paths, infer_format_name, load_export
from psyolo.backends.exported import EmbeddedNms, ExportMetadata, ExportOptions
from psyolo.backends.nms_graph import append_nms
from psyolo.backends.pytorch import PyTorchBackend
from psyolo.backends.verification import FLOAT32_TOLERANCES, measure_differences
from psyolo.checkpoint.weights import ModelMetadata, Weights
from psyolo.config.loader import load_user_module
from psyolo.data.formats.base import DatasetReader
from psyolo.data.formats.discovery import open_dataset
from psyolo.data.image_io import read_image
from psyolo.data.synthetic import generate_scene
from psyolo.errors import UserError, format_suggestion
from psyolo.inference.config import DEFAULT_MIN_SCORE, DEFAULT_NMS_IOU
from psyolo.inference.model_source import RunSource, WeightsSource, resolve_model_source
from psyolo.inference.preprocessing import apply_letterboxes, plan_letterbox
from psyolo.models.architectures.base import DetectionModel
from psyolo.models.config import SIZE_DIVISOR
from psyolo.pretrained import list_pretrained
from psyolo.utils.config import format_validation_error
from psyolo.utils.device import resolve_device
from psyolo.utils.file_io import check_output_paths, write_atomic
from psyolo.utils.imports import import_optional

logger = logging.getLogger(__name__)

_CALIBRATION_SET_SIZE = 128
_VERIFICATION_SET_SIZE = 3
_DEFAULT_MAX_DETECTIONS = 1000


def export(
    weights: str | Path,
    format: str | None = None,
    out: str | Path | None = None,
    *,
    int8: bool = False,
    data: str | Path | None = None,
    input_shape: Sequence[int] | None = None,
    nms: bool = False,
    min_score: float | None = None,
    nms_iou: float | None = None,
    max_detections: int | None = None,
    config: str | Path | None = None,
) -> dict[str, Any]:
    """Export a model, and verify the export's outputs against PyTorch's.

    Args:
        weights: A weights file, a run directory (its best weights) or a pretrained model's name.
        format: onnx, openvino or tensorrt; by default the one that the suffix of `out` implies, or else onnx.
        out: The output file or directory. The default is next to the weights, or for a pretrained model in
            the working directory. No existing file is overwritten.
        int8: Quantize the model, with calibration on the train split of `data`.
        data: A dataset, on whose val split both models are scored.
        input_shape: A fixed (batch, height, width). By default ONNX and OpenVINO take any shape, and TensorRT
            takes one square image of the weights' `image_size`.
        nms: Put class-agnostic NMS into the graph, which then outputs `max_detections` rows per image.
        min_score: The confidence threshold of `nms`; by default that of the weights.
        nms_iou: The IoU threshold of `nms`; by default that of the weights.
        max_detections: The maximum number of detections per image of `nms`; by default 1000.
        config: The Python file that registers the model's custom components, if it has any.

    Returns:
        The export's `path`, the maximum absolute differences `score` and `box_pixels`, and with `data` the
        AP and AP50 of both models under `coco`. With `nms`, both are scored at the thresholds under `nms`.
    """
    implied_format = infer_format_name(Path(out or ""))
    format = format or implied_format or "onnx"
    if implied_format not in (None, format):
        raise UserError(f"The suffix of `out` ({out}) implies {implied_format}, but `format` is {format}.")
    if format not in EXPORT_FORMATS:
        raise UserError(f"Unknown `format` '{format}'. {format_suggestion(format, EXPORT_FORMATS)}")
    if int8 and data is None:
        raise UserError("`int8` requires `data`, for calibration on its train split.")
    export_format = EXPORT_FORMATS[format]
    weights_path = resolve_model_source(weights, (RunSource, WeightsSource)).path
    default_directory = Path() if weights_path in list_pretrained().values() else weights_path.parent
    default_name = f"{weights_path.stem}{'-int8' * int8}{export_format.suffixes[0]}"
    out = Path(out or default_directory / default_name).expanduser()
    model_path = export_format.get_model_path(out)
    # The model file is last, so that it never exists without the others.
    output_paths = [*map(model_path.with_suffix, export_format.suffixes[1:]), model_path]
    # An export's directory must not be an existing file, or hold an export in another format.
    check_output_paths([weights_path], {*output_paths, *find_export_paths(out), *filter(Path.is_file, [out])})
    export_format.import_runtime()  # fail before the slow steps
    is_float16 = format == "tensorrt"
    if int8:
        import_optional("onnxruntime" if is_float16 else "nncf", "int8")
    if config is not None:
        load_user_module(Path(config))

    saved = Weights.read(weights_path)
    model, model_metadata = saved.build_model(), saved.metadata
    thresholds = {"min_score": min_score, "nms_iou": nms_iou, "max_detections": max_detections}
    options = _build_options(format, int8, input_shape, nms, thresholds, model, model_metadata)
    metadata = ExportMetadata(model_metadata, options)
    dataset = open_dataset(data) if data is not None else None
    calibration_batches = _sample_batches(metadata, dataset, "train", _CALIBRATION_SET_SIZE) if int8 else []
    verification_batches = _sample_batches(metadata, dataset, "val", _VERIFICATION_SET_SIZE)
    # `evaluate` would score all of a dataset without splits, including the calibration images.
    settings: dict[str, Any] = {"split": "val" if dataset and dataset.default_split == "default" else None}
    if options.embedded_nms:
        settings |= options.embedded_nms.model_dump(exclude_none=True) | {"multi_label": False}
    pytorch_metrics = evaluate(weights_path, data, **settings)["coco"] if dataset else None

    logger.info(f"Exporting to {model_path}" + f", calibrating on {len(calibration_batches)} batches" * int8)
    proto = conversion.convert_to_onnx(model, format, options.input_shape, is_float16)
    if options.embedded_nms:
        append_nms(proto, options.embedded_nms)
    with tempfile.TemporaryDirectory() as temporary_directory:
        temporary_path = Path(temporary_directory, model_path.name)
        export_format.export_model(proto, metadata.to_json(), temporary_path, calibration_batches)
        reference = PyTorchBackend(model, model_metadata, resolve_device("cpu"), "fp32")
        exported = load_export(temporary_path, "fp16" if is_float16 else "fp32")
        differences = measure_differences(reference, exported, verification_batches)
        # Lower precisions have no tolerance, but must not overflow.
        tolerances = (
            FLOAT32_TOLERANCES if exported.precision == "float32" else dict.fromkeys(differences, np.inf)
        )
        if not all(differences[key] < limit for key, limit in tolerances.items()):
            raise UserError(f"The export was not saved, because it differs from PyTorch: {differences}")
        for path in output_paths:
            write_atomic(path, temporary_path.with_name(path.name).read_bytes())
    report: dict[str, Any] = {"path": str(out), **differences}
    if options.embedded_nms:
        report["nms"] = options.embedded_nms.model_dump()
    if pytorch_metrics:
        metrics = {
            "pytorch": pytorch_metrics,
            "export": evaluate(model_path, data, precision="auto", **settings)["coco"],
        }
        report["coco"] = {name: {key: metrics[name][key] for key in ("AP", "AP50")} for name in metrics}
    return report


def _build_options(
    format: str,
    int8: bool,
    input_shape: Sequence[int] | None,
    nms: bool,
    thresholds: dict[str, Any],
    model: DetectionModel,
    metadata: ModelMetadata,
) -> ExportOptions:
    """Validate the arguments of `export`, and take the defaults of `thresholds` from `metadata`."""
    thresholds = {name: value for name, value in thresholds.items() if value is not None}
    if thresholds and not nms:
        raise UserError(f"`{'`, `'.join(thresholds)}`: no effect without `nms`.")
    if "nms_iou" in thresholds and not model.requires_nms:
        raise UserError(f"`nms_iou` ({thresholds['nms_iou']}) has no effect because the model is NMS-free.")
    if format == "tensorrt":
        if nms:
            raise UserError(
                "`nms` is for ONNX and OpenVINO. With TensorRT, psyolo runs NMS after the engine."
            )
        input_shape = input_shape or (1, metadata.image_size, metadata.image_size)
    defaults = {
        "min_score": metadata.min_score or DEFAULT_MIN_SCORE,
        "nms_iou": (metadata.nms_iou or DEFAULT_NMS_IOU) if model.requires_nms else None,
        "max_detections": _DEFAULT_MAX_DETECTIONS,
    }
    try:
        return ExportOptions(
            int8=int8,
            requires_nms=model.requires_nms and not nms,
            input_shape=input_shape,  # type: ignore[arg-type]
            embedded_nms=EmbeddedNms.model_validate(defaults | thresholds) if nms else None,
        )
    except pydantic.ValidationError as error:
        if error.errors()[0]["loc"][0] == "input_shape":
            raise UserError(
                f"`input_shape` ({input_shape}) must be a batch size, a height and a width. Both sides "
                f"must be multiples of {SIZE_DIVISOR} from 64 to 8192."
            ) from None
        raise UserError(format_validation_error(error)) from None


def _sample_batches(
    metadata: ExportMetadata, dataset: DatasetReader | None, split_name: str, count: int
) -> list[np.ndarray]:
    """Return the export's inputs for up to `count` evenly spaced images of a split, or two synthetic ones."""
    if dataset is None:
        scene = generate_scene(np.random.default_rng(0))[0]
        images: Any = [cv2.resize(scene, size) for size in ((1920, 1080), (600, 800))]
    else:
        paths = list(dataset.read_split(split_name).iterate_image_paths())
        indices = np.unique(np.linspace(0, len(paths) - 1, count).astype(int)).tolist()
        images = (read_image(paths[index], metadata.model.intensity_range) for index in indices)
    input_size, batch_size, fixed_size = metadata.model.image_size, 1, None
    if shape := metadata.options.input_shape:
        input_size, batch_size, fixed_size = max(shape[1:]), shape[0], (shape[2], shape[1])
    batches = []
    for group in itertools.batched(images, batch_size):
        letterboxes = [plan_letterbox(image.shape[1::-1], input_size, fixed_size) for image in group]
        batch = apply_letterboxes(group, letterboxes)
        batches.append(np.resize(batch, (batch_size, *batch.shape[1:])))  # repeats a short batch's images
    return batches
