"""Weights files: a state dict, and the metadata that inference needs.

Exports share ModelMetadata and run without torch, so this module imports it only to build a model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pydantic
from pydantic import PositiveInt

from psyolo.checkpoint.serialization import read_tensors, write_tensors
from psyolo.data.image_io import PAD_VALUE, IntensityRange
from psyolo.errors import UserError
from psyolo.models.config import SIZE_DIVISOR, ModelConfig
from psyolo.pretrained import format_spelling_hint, resolve_weights_path
from psyolo.utils.config import Fraction, config_to_dict, format_validation_error

if TYPE_CHECKING:
    from torch import Tensor

    from psyolo.models.architectures.base import DetectionModel

# Constant in psyolo, and saved for other programs that read the file.
_PREPROCESSING = {
    "channels": "RGB",
    "resize": "long side to image_size, bilinear",
    "pad_to_multiple_of": SIZE_DIVISOR,
    "pad_value": PAD_VALUE,
    "divide_by": 255,
}


class ModelMetadata(pydantic.BaseModel, frozen=True):
    """The architecture, classes and preprocessing of a model, as stored in weights files and exports."""

    model: ModelConfig
    class_names: tuple[str, ...]
    image_size: int  # the longest side after resizing, in pixels
    intensity_range: IntensityRange | None = None  # the 16-bit values that map to 0 and 255
    category_ids: tuple[int, ...] | None = None  # the dataset's ID of each class
    # From calibration when training ends. They are None in an unfinished run, and before format 3.
    nms_iou: Fraction | None = None  # the IoU threshold of class-agnostic NMS
    min_score: Fraction | None = None  # the recommended confidence threshold
    source_size_range: tuple[PositiveInt, PositiveInt] | None = None  # train images' longest side, unresized
    license: str | None = None  # of the imported checkpoint that the weights derive from
    # The input and output channels of each layer that pruning has changed, by module name.
    layer_widths: dict[str, tuple[PositiveInt, PositiveInt]] = {}
    training: dict[str, Any] = {}  # provenance, which inference does not read

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON object that files store."""
        return {
            "model": config_to_dict(self.model),
            "class_names": self.class_names,
            "category_ids": self.category_ids,
            "image_size": self.image_size,
            "nms_iou": self.nms_iou,
            "min_score": self.min_score,
            "source_size_range": self.source_size_range,
            "preprocessing": _PREPROCESSING | {"intensity_range": self.intensity_range},
            **({"license": self.license} if self.license else {}),
            **({"layer_widths": self.layer_widths} if self.layer_widths else {}),
            "training": self.training,
        }

    def build_model(self) -> DetectionModel:
        """Build the model with random weights, on the CPU and in training mode."""
        from psyolo.models.build import build_model
        from psyolo.models.layer_widths import apply_layer_widths

        model = build_model(self.model, len(self.class_names))
        apply_layer_widths(model, self.layer_widths)
        return model

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], path: Path) -> Self:
        """Validate a JSON object in the current format. Errors name `path`, the file that it came from."""
        try:
            return cls(**{**saved, "intensity_range": saved["preprocessing"]["intensity_range"]})
        except pydantic.ValidationError as error:
            raise UserError(f"The metadata in {path} is corrupt: {format_validation_error(error)}") from None
        except (LookupError, TypeError) as error:
            raise UserError(f"The metadata in {path} is corrupt: {error!r}") from None


@dataclass(frozen=True)
class Weights:
    """The content of a weights file."""

    tensors: dict[str, Tensor]  # the state dict, before BatchNorm fusion
    metadata: ModelMetadata

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read a weights file of any format version, or a pretrained model by name."""
        path = resolve_weights_path(path)
        if path.is_dir():
            raise UserError(f"{path} is a directory. Pass a weights file, like {path / 'best.safetensors'}.")
        if not path.exists():
            raise UserError(f"There is no weights file at {path}.{format_spelling_hint(path)}")
        tensors, saved = read_tensors(path, "weights")
        return cls(tensors, ModelMetadata.from_dict(saved, path))

    def save(self, path: Path) -> None:
        """Write the weights to `path` atomically."""
        write_tensors(path, "weights", self.tensors, self.metadata.to_dict())

    def build_model(self) -> DetectionModel:
        """Build the model on the CPU, in training mode, and load the tensors into it."""
        model = self.metadata.build_model()
        try:
            model.load_state_dict(self.tensors)
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise UserError(
                f"The weights do not match their model. Has a custom component changed? {cause}"
            ) from None
        return model
