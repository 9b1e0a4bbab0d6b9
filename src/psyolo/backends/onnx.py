"""Export to ONNX, and inference with ONNX Runtime on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from psyolo.backends.exported import CpuBackend, ExportMetadata, convert_to_float_input
from psyolo.backends.quantization import describe_onnx_nodes, quantize_model
from psyolo.checkpoint.serialization import METADATA_KEY
from psyolo.errors import UserError
from psyolo.utils.imports import import_optional


class OnnxBackend(CpuBackend):
    """Runs the .onnx file at `path`. `precision` is auto or fp32."""

    name = "onnxruntime"
    max_compiled_shapes = 3  # compiling takes less time than one inference

    def __init__(self, path: Path, precision: str, device: str = "auto") -> None:
        if precision not in ("auto", "fp32"):
            raise UserError(f"ONNX Runtime does not support `precision` {precision}. Export to OpenVINO.")
        self._model_bytes = path.read_bytes()
        session = create_session(self._model_bytes, 1, optimize=False)
        self._dimensions = session.get_inputs()[0].shape  # a name if dynamic
        super().__init__(_parse_metadata(session, path), "float32", device)

    def _compile_model(self, shape: tuple[int, ...], worker_count: int) -> Any:
        sizes = zip(self._dimensions, (shape[0], 3, *shape[1:3]), strict=True)
        dimension_sizes = {name: size for name, size in sizes if isinstance(name, str)}
        # The callers share the session's thread pool, and each of them also computes.
        thread_count = 1 + max(self.thread_count - worker_count, 0)
        return create_session(self._model_bytes, thread_count, dimension_sizes)

    def _run_model(self, compiled_model: Any, images: np.ndarray) -> list[Any]:
        return compiled_model.run(None, {"images": convert_to_float_input(images)})


def import_runtime() -> Any:
    """Return the onnxruntime module."""
    return import_optional("onnxruntime", "onnx")


def create_session(
    model_bytes: bytes,
    thread_count: int,
    dimension_sizes: dict[str, int] | None = None,
    optimize: bool = True,
) -> Any:
    """Return an InferenceSession on the CPU. `thread_count` includes the calling thread."""
    onnxruntime = import_runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.force_spinning_stop", "1")  # frees the cores between calls
    for name, size in (dimension_sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model_bytes, options, ["CPUExecutionProvider"])


def read_metadata(path: Path) -> ExportMetadata:
    """Read the metadata of the .onnx file `path`."""
    return _parse_metadata(create_session(path.read_bytes(), 1, optimize=False), path)


def _parse_metadata(session: Any, path: Path) -> ExportMetadata:
    return ExportMetadata.from_json(session.get_modelmeta().custom_metadata_map[METADATA_KEY], path)


def export_model(
    proto: Any, metadata_json: str, path: Path, calibration_batches: Sequence[np.ndarray]
) -> None:
    """Write the graph `proto` to the .onnx file `path`, in INT8 if there are `calibration_batches`."""
    if calibration_batches:
        proto = quantize_model(proto, describe_onnx_nodes(proto), calibration_batches)
    proto.metadata_props.add(key=METADATA_KEY, value=metadata_json)
    path.write_bytes(proto.SerializeToString())
