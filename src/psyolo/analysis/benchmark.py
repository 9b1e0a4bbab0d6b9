"""Latency, throughput and peak memory of predictors."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from psyolo.backends.pytorch import PyTorchBackend
from psyolo.checkpoint.weights import ModelMetadata
from psyolo.inference.config import InferenceConfig
from psyolo.inference.postprocessing import restore_boxes, select_detections
from psyolo.inference.predictor import Predictor
from psyolo.inference.preprocessing import Letterbox, apply_letterboxes, plan_letterbox
from psyolo.models.architectures.base import DetectionModel
from psyolo.utils.device import synchronize_device

_WARMUP_ROUND_COUNT = 2
_STAGE_NAMES = ("preprocessing", "network", "nms")

Pipeline = Sequence[Callable[[Any], Any]]  # each stage takes the previous result; the first takes None


def time_interleaved(
    pipelines: Sequence[Pipeline], device: torch.device, seconds: float, min_round_count: int
) -> np.ndarray:
    """Return durations in seconds [pipelines, rounds, stages], spending about `seconds` per pipeline.

    Every round runs all pipelines, so a change in the machine's load affects them equally.
    """

    def time_pipeline(pipeline: Pipeline) -> np.ndarray:
        timestamps, result = [time.perf_counter()], None
        for stage in pipeline:
            result = stage(result)
            synchronize_device(device)
            timestamps.append(time.perf_counter())
        return np.diff(timestamps)

    for pipeline in [*pipelines] * _WARMUP_ROUND_COUNT:
        time_pipeline(pipeline)
    rounds: list[list[np.ndarray]] = []
    deadline = time.perf_counter() + seconds * len(pipelines)
    while len(rounds) < min_round_count or time.perf_counter() < deadline:
        rounds.append(list(map(time_pipeline, pipelines)))
    return np.array(rounds).swapaxes(0, 1)


def measure_forward_seconds(predictors: Sequence[Predictor], seconds: float = 0.5) -> list[float]:
    """Return each predictor's median duration of a forward pass on one square image of its input size."""
    rng = np.random.default_rng(0)
    images = (rng.integers(256, size=(p.image_size, p.image_size, 3), dtype=np.uint8) for p in predictors)
    pipelines = list(map(_build_forward_pipeline, predictors, images))
    device = torch.device(predictors[0].device)
    return np.median(time_interleaved(pipelines, device, seconds, 7), (1, 2)).tolist()


def benchmark_predictors(
    predictors: Sequence[Predictor],
    frame: np.ndarray,
    batch_sizes: Sequence[int],
    device: torch.device,
    seconds: float,
) -> list[dict[str, Any]]:
    """Return each predictor's latency per stage on the RGB `frame`, and its throughput per batch size."""
    pipelines = [_build_full_pipeline(predictor, frame) for predictor in predictors]
    results: list[dict[str, Any]] = []
    milliseconds = 1e3 * time_interleaved(pipelines, device, seconds, 20)
    for predictor, times in zip(predictors, milliseconds, strict=True):
        latencies = {
            stage: {"median": float(np.median(values)), "p95": float(np.percentile(values, 95))}
            for stage, values in zip((*_STAGE_NAMES, "total"), (*times.T, times.sum(1)), strict=True)
        }
        results.append(
            {
                "engine": predictor.backend.name,
                "precision": predictor.backend.precision,
                "detections": len(predictor.predict_image(frame)),
                "rounds": len(times),
                "min_score": predictor.config.min_score,
                "latency_ms": latencies,
                "throughput": [],
            }
        )
    for size in batch_sizes:
        pipelines = [_build_forward_pipeline(predictor, frame, size) for predictor in predictors]
        speeds = size / np.median(time_interleaved(pipelines, device, seconds / 2, 3), (1, 2))
        for result, predictor, speed in zip(results, predictors, speeds.tolist(), strict=True):
            memory = _measure_peak_megabytes(predictor, frame, size)
            entry = {"batch_size": size, "images_per_second": speed, "peak_memory_mb": memory}
            result["throughput"].append(entry)
    return results


def build_untrained_predictor(
    model: DetectionModel, metadata: ModelMetadata, config: InferenceConfig, device: torch.device
) -> Predictor:
    """Wrap a randomly initialized `model` for timing. Its BatchNorm statistics are calibrated in place."""
    return Predictor(PyTorchBackend(calibrate_batch_norm(model), metadata, device, config.precision), config)


def calibrate_batch_norm(model: DetectionModel) -> DetectionModel:
    """Set BatchNorm statistics from a random batch. With the initial ones, activations decay to denormals."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.rand(2, 3, 128, 128, generator=torch.Generator().manual_seed(0)))
    return model


class PeakMemoryTracker(TorchDispatchMode):
    """Records in `peak_bytes` the maximum live storage of `tensors` and of those created in its context."""

    def __init__(self, *tensors: Tensor) -> None:
        super().__init__()
        self.live_storages: Any = WeakIdKeyDictionary()
        self.peak_bytes = 0
        self._track_storages(tensors)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self._track_storages(result)
        return result

    def _track_storages(self, tensors: Any) -> None:
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)):
            self.live_storages[storage] = storage.nbytes()
        self.peak_bytes = max(self.peak_bytes, sum(self.live_storages.values()))


def _plan_frame_letterbox(predictor: Predictor, frame: np.ndarray) -> Letterbox:
    shape = predictor.backend.input_shape
    return plan_letterbox(frame.shape[1::-1], predictor.image_size, (shape[2], shape[1]) if shape else None)


def _preprocess_frame(predictor: Predictor, frame: np.ndarray, batch_size: int = 1) -> Tensor:
    images = apply_letterboxes([frame] * batch_size, [_plan_frame_letterbox(predictor, frame)] * batch_size)
    return torch.as_tensor(images, device=predictor.device)


def _build_forward_pipeline(predictor: Predictor, frame: np.ndarray, batch_size: int = 1) -> Pipeline:
    images = _preprocess_frame(predictor, frame, batch_size)
    return [lambda _: predictor.backend(images)]


def _build_full_pipeline(predictor: Predictor, frame: np.ndarray) -> Pipeline:
    """Split `predictor.predict_image(frame)` into the stages of _STAGE_NAMES, with resizing on the host."""
    letterbox = _plan_frame_letterbox(predictor, frame)
    return [
        lambda _: _preprocess_frame(predictor, frame),
        predictor.backend,
        lambda output: restore_boxes(select_detections(output, predictor.config)[0], letterbox),
    ]


def _measure_peak_megabytes(predictor: Predictor, frame: np.ndarray, batch_size: int) -> float | None:
    """Return the peak of weights and activations, or None for runtimes that do not expose their tensors."""
    if not isinstance(backend := predictor.backend, PyTorchBackend):
        return None
    with PeakMemoryTracker(*backend.module.state_dict().values()) as tracker:
        backend.forward(_preprocess_frame(predictor, frame, batch_size))
    return tracker.peak_bytes / 1e6
