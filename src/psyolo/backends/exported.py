"""The metadata of an export, and what the runtimes of all export formats share."""

import copy
import functools
import json
import logging
import os
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import cv2
import numpy as np
import pydantic
from pydantic import Field, PositiveInt

from psyolo.checkpoint.migrations import FORMAT_VERSION, migrate_metadata
from psyolo.checkpoint.weights import ModelMetadata
from psyolo.errors import UserError
from psyolo.models.config import SIZE_DIVISOR
from psyolo.structures import Predictions
from psyolo.utils.config import Fraction
from psyolo.utils.host import get_cpu_count

logger = logging.getLogger(__name__)

_InputSide = Annotated[int, Field(ge=64, le=8192, multiple_of=SIZE_DIVISOR)]


class EmbeddedNms(pydantic.BaseModel, frozen=True):
    """The settings of the class-agnostic NMS inside an export."""

    min_score: Fraction
    nms_iou: Fraction | None  # None for an NMS-free model, whose boxes are only thresholded and sorted
    max_detections: Annotated[int, Field(ge=1, le=30_000)]


class ExportOptions(pydantic.BaseModel, frozen=True):
    """How a model was exported. The defaults describe files that lack a field."""

    int8: bool = False
    requires_nms: bool = True  # of the export's outputs
    input_shape: tuple[PositiveInt, _InputSide, _InputSide] | None = None  # batch, height, width
    embedded_nms: EmbeddedNms | None = None


@dataclass(frozen=True)
class ExportMetadata:
    """The JSON object that an export stores under METADATA_KEY."""

    model: ModelMetadata
    options: ExportOptions

    @classmethod
    def from_json(cls, text: str | bytes, path: Path) -> Self:
        """Parse metadata of any format version. Errors name `path`, the file that it came from."""
        saved = json.loads(text)
        return cls(ModelMetadata.from_dict(migrate_metadata(saved, path), path), ExportOptions(**saved))

    def to_json(self) -> str:
        """Serialize everything but `training`, which may contain local paths."""
        fields = {"training": {}, "format_version": FORMAT_VERSION, **self.options.model_dump()}
        return json.dumps(self.model.to_dict() | fields)


class ExportedBackend:
    """The attributes of a Backend that an export's metadata determines."""

    def __init__(self, metadata: ExportMetadata, float_precision: str) -> None:
        self.metadata, options = metadata.model, metadata.options
        self.requires_nms, self.embedded_nms = options.requires_nms, options.embedded_nms
        self.input_shape = options.input_shape
        self.precision = "int8" if options.int8 else float_precision


class CpuBackend(ExportedBackend, ABC):
    """A thread-safe runtime for NumPy arrays. A subclass implements `_compile_model` and `_run_model`.

    The model is compiled for each input shape on first use, because static shapes run faster.
    """

    device = "cpu"
    max_compiled_shapes = 8  # each holds its own activation memory

    def __init__(self, metadata: ExportMetadata, float_precision: str, device: str) -> None:
        if device not in ("auto", "cpu"):
            raise UserError(
                f"ONNX and OpenVINO exports run on the CPU. For `device` {device}, pass the weights."
            )
        super().__init__(metadata, float_precision)
        self.thread_count, self.worker_count = get_thread_count(), 1
        self._compile_lock = threading.Lock()
        self._get_compiled_model = functools.lru_cache(self.max_compiled_shapes)(self._compile_model)

    def divide_threads(self, worker_count: int) -> Self:
        """Return a backend for `worker_count` concurrent callers, among which the threads are divided.

        That has a higher throughput than one caller with all threads, and a higher latency.
        """
        backend = copy.copy(self)
        backend.worker_count = worker_count
        return backend

    def __call__(self, images: Any) -> Predictions:
        images = np.ascontiguousarray(images)
        if self.input_shape is None:
            outputs = self._run_batch(images)
        else:
            batch_size, image_count = self.input_shape[0], len(images)
            if image_count % batch_size:
                images = np.pad(images, [(0, -image_count % batch_size), (0, 0), (0, 0), (0, 0)])
            results = map(self._run_batch, np.split(images, len(images) // batch_size))
            outputs = [np.concatenate(parts)[:image_count] for parts in zip(*results, strict=True)]
        return self._expand_detections(*outputs) if self.embedded_nms else Predictions(*outputs)

    def _run_batch(self, images: np.ndarray) -> list[Any]:
        with self._compile_lock:
            compiled_model = self._get_compiled_model(images.shape, self.worker_count)
        return self._run_model(compiled_model, images)

    def _expand_detections(self, boxes: Any, scores: Any, labels: Any, counts: Any) -> Predictions:
        """Convert the outputs of embedded NMS to one row of class scores per box."""
        if counts.max() == scores.shape[1]:
            _warn_about_truncation(scores.shape[1])
        is_label = labels[..., None] == np.arange(len(self.metadata.class_names))
        return Predictions(boxes, scores[..., None] * is_label)

    @abstractmethod
    def _compile_model(self, shape: tuple[int, ...], worker_count: int) -> Any: ...

    @abstractmethod
    def _run_model(self, compiled_model: Any, images: np.ndarray) -> list[Any]: ...


def convert_to_float_input(images: np.ndarray) -> np.ndarray:
    """Convert uint8 `images` [batch, height, width, 3] to float32 [batch, 3, height, width] in 0..1."""
    batch = np.empty((len(images), 3, *images.shape[1:3]), np.float32)
    for image, planes in zip(images, batch, strict=True):
        for channel, plane in zip(cv2.split(image), planes, strict=True):
            cv2.addWeighted(channel, 1 / 255, channel, 0, 0, plane, cv2.CV_32F)  # twice as fast as NumPy
    return batch


def get_thread_count() -> int:
    """Return the number of CPUs that this process may use, or OMP_NUM_THREADS if that is lower."""
    cpu_count, limit = get_cpu_count(), os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit) or cpu_count, cpu_count) if limit.isdecimal() else cpu_count


@functools.cache
def _warn_about_truncation(max_detections: int) -> None:
    logger.warning(
        f"An image reached the export's `max_detections` ({max_detections}), so objects may be missing. "
        "Export with a higher one."
    )
