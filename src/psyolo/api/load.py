"""`psyolo.load`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from psyolo.config.loader import load_user_module
from psyolo.inference.config import PREDICTION_DEFAULTS, apply_inference_options
from psyolo.inference.model_source import PREDICTOR_SOURCE_TYPES, resolve_model_source
from psyolo.inference.predictor import Predictor, build_predictor


def load(
    weights: str | Path,
    *,
    config: str | Path | None = None,
    device: str = "auto",
    classes: str | Iterable[str] | None = None,
    **options: Any,
) -> Predictor:
    """Load a model as a predictor, which is called with images and returns their detections.

    Args:
        weights: A weights file, a run directory (its best weights), an export or a pretrained model's name.
        config: The Python file that registers the model's custom components, if it has any.
        device: auto, cpu, mps, cuda or cuda:N. ONNX and OpenVINO exports run on the CPU.
        classes: The names of the classes to keep, in any case; by default all.
        **options: Fields of InferenceConfig. By default the weights supply the thresholds and the scale,
            large images are tiled, and each object gets one box, without a limit on their number.
    """
    inference_config = apply_inference_options(PREDICTION_DEFAULTS, options)
    if config is not None:
        load_user_module(Path(config))
    source = resolve_model_source(weights, PREDICTOR_SOURCE_TYPES)
    return build_predictor(source, inference_config, device).with_options(classes=classes)
