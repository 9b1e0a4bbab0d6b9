"""`psyolo.bench`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from psyolo.analysis.benchmark import benchmark_predictors, build_untrained_predictor
from psyolo.api.overrides import BENCH_SETTINGS, normalize_overrides, reject_unused_overrides
from psyolo.backends.base import infer_format_name, read_export_metadata
from psyolo.config.loader import load_user_module
from psyolo.data.image_io import read_image
from psyolo.data.synthetic import generate_scene
from psyolo.errors import UserError
from psyolo.inference import model_source
from psyolo.inference.config import DEFAULT_MIN_SCORE, PREDICTION_DEFAULTS
from psyolo.inference.model_summary import FRAME_SIZE, load_model_summary, measure_model
from psyolo.inference.predictor import build_predictor
from psyolo.utils.config import override
from psyolo.utils.device import resolve_device
from psyolo.utils.host import disable_malloc_trim
from psyolo.utils.provenance import collect_provenance

_MAX_BATCH_SIZE, _MAX_SECONDS = 1024, 3600


def bench(
    models: Sequence[str | Path],
    *,
    image: str | Path | None = None,
    batch_sizes: Sequence[int] | None = None,
    seconds: float = 2,
    config: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    overrides: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Measure the complexity, latency, throughput and peak memory of models.

    Args:
        models: Configs, weights, exports or run directories. ONNX and OpenVINO exports run on the CPU.
        image: The image to predict on. The default is a generated 1920×1080 frame.
        batch_sizes: The batch sizes for throughput. The default is 1, 8, 32 on a GPU and 1, 2, 8 on a CPU.
        seconds: The approximate duration of each model's latency measurement.
        config: A Python file that registers the custom components of the weights.
        device: auto, cpu, cuda, cuda:N or mps.
        precision: auto, fp32, bf16 or fp16.
        overrides: Settings of the configs: `model.*` and `train.image_size`. Training options are rejected.

    Returns:
        The report, with one entry per model under "models", and the hardware and library versions.
    """
    overrides = normalize_overrides(overrides)
    torch_device = resolve_device(overrides.pop("train.device", device))
    reject_unused_overrides(overrides, BENCH_SETTINGS, "bench")
    batch_sizes = batch_sizes or ((1, 8, 32) if torch_device.type == "cuda" else (1, 2, 8))
    if not all(1 <= size <= _MAX_BATCH_SIZE for size in batch_sizes):
        raise UserError(f"`batch_sizes` ({list(batch_sizes)}) must be from 1 to {_MAX_BATCH_SIZE}.")
    if not 0 <= seconds <= _MAX_SECONDS:
        raise UserError(f"`seconds` ({seconds:g}) must be from 0 to {_MAX_SECONDS}.")
    if config is not None:
        load_user_module(Path(config))
    disable_malloc_trim()

    # One forward pass at the training size, and one threshold for all models.
    fixed_options = {"tile": None, "image_size": None, "min_score": DEFAULT_MIN_SCORE}
    options = override(PREDICTION_DEFAULTS, fixed_options | {"precision": precision})
    names = [models] if isinstance(models, str | Path) else models
    sources = [model_source.resolve_model_source(name, model_source.SUMMARY_SOURCE_TYPES) for name in names]
    summaries, predictors = [load_model_summary(source, overrides) for source in sources], []
    for source, summary in zip(sources, summaries, strict=True):
        if isinstance(source, model_source.ConfigSource):
            predictors += [build_untrained_predictor(summary.model, summary.metadata, options, torch_device)]
        elif isinstance(source, model_source.ExportSource):
            # NMS inside an export cannot use a lower threshold than its own.
            nms = read_export_metadata(source.path).options.embedded_nms
            min_score = max(nms.min_score if nms else 0, DEFAULT_MIN_SCORE)
            device = str(torch_device) if infer_format_name(source.path) == "tensorrt" else "cpu"
            predictors += [build_predictor(source, override(options, {"min_score": min_score}), device)]
        else:
            predictors += [build_predictor(source, options, str(torch_device))]
    if image is None:
        frame = cv2.resize(generate_scene(np.random.default_rng(0))[0], FRAME_SIZE)
    else:
        frame = read_image(Path(image), predictors[0].metadata.intensity_range)

    timings, reports = benchmark_predictors(predictors, frame, batch_sizes, torch_device, seconds), []
    for source, summary, timing in zip(sources, summaries, timings, strict=True):
        complexity = measure_model(summary, frame.shape[1::-1])
        del complexity["stages"]
        is_trained = not isinstance(source, model_source.ConfigSource)
        reports.append({"name": source.name, "trained": is_trained} | complexity | timing)
    return {
        "image": {"source": str(image or "generated"), "width": frame.shape[1], "height": frame.shape[0]},
        "min_score": options.min_score,
        "models": reports,
        **collect_provenance(torch_device),
    }
