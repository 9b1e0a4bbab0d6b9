"""The parameter count and FLOPs of a config, weights or an export."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from psyolo.backends.base import read_export_metadata
from psyolo.checkpoint.weights import ModelMetadata, Weights
from psyolo.config.auto_settings import resolve_data_settings
from psyolo.config.experiment import check_overrides
from psyolo.data.formats.visdrone import CLASS_NAMES
from psyolo.errors import UserError
from psyolo.inference.model_source import ConfigSource, ExportSource, ModelSource, read_metadata
from psyolo.inference.preprocessing import Size, plan_letterbox
from psyolo.models.architectures.base import DetectionModel
from psyolo.models.build import build_model
from psyolo.models.complexity import measure_complexity
from psyolo.utils.config import config_to_dict, override

PAPER_IMAGE_SIZE = 640  # the paper counts FLOPs on a square input of this size
FRAME_SIZE = (1920, 1080)  # width, height


@dataclass(frozen=True)
class ModelSummary:
    """A PyTorch model for a source. It has random weights if the source is a config or an export."""

    name: str
    model: DetectionModel
    metadata: ModelMetadata
    details: dict[str, Any]  # a config's settings, or the saved `model` and `training` entries
    fixed_size: Size | None = None  # the input width and height of a fixed-shape export


def load_model_summary(source: ModelSource, overrides: Mapping[str, Any]) -> ModelSummary:
    """Build the model of `source`. Only a config accepts `overrides`; it gets VisDrone's ten classes."""
    if isinstance(source, ConfigSource):
        experiment = override(source.experiment, overrides)
        check_overrides(experiment, overrides)
        model, image_size = (
            build_model(experiment.model, len(CLASS_NAMES)),
            resolve_data_settings(experiment, None).train.image_size,
        )
        metadata = ModelMetadata(model=experiment.model, class_names=CLASS_NAMES, image_size=image_size)
        return ModelSummary(source.name, model, metadata, config_to_dict(experiment))
    if overrides:
        raise UserError("Settings cannot be overridden for weights. Pass a config instead.")
    fixed_size = None
    if isinstance(source, ExportSource):
        metadata, shape = read_metadata(source), read_export_metadata(source.path).options.input_shape
        fixed_size = (shape[2], shape[1]) if shape else None
        model = metadata.build_model()
    else:
        weights = Weights.read(source.path)
        metadata, model = weights.metadata, weights.build_model()
    details = {"model": config_to_dict(metadata.model), "training": metadata.training}
    return ModelSummary(source.name, model, metadata, details, fixed_size)


def measure_model(summary: ModelSummary, frame_size: Sequence[int] = FRAME_SIZE) -> dict[str, Any]:
    """Count parameters and GFLOPs at PAPER_IMAGE_SIZE, in total and under `stages` per stage.

    `frame_gflops` includes matrix products, for a frame of `frame_size` (width, height) that is resized and
    padded to `frame_input`.
    """
    stages = measure_complexity(summary.model, PAPER_IMAGE_SIZE, PAPER_IMAGE_SIZE)
    letterbox = plan_letterbox(
        (frame_size[0], frame_size[1]), summary.metadata.image_size, summary.fixed_size
    )
    width, height = letterbox.padded_size
    return {
        **asdict(stages.pop("total")),
        "frame_gflops": measure_complexity(summary.model, height, width)["total"].true_gflops,
        "frame_input": {"width": width, "height": height},
        "stages": {stage: asdict(complexity) for stage, complexity in stages.items()},
    }
