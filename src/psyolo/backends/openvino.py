"""Export to OpenVINO IR, and inference with OpenVINO on the CPU."""

import queue
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from psyolo.backends.exported import CpuBackend, ExportMetadata
from psyolo.backends.quantization import GraphNode, quantize_model
from psyolo.checkpoint.serialization import METADATA_KEY
from psyolo.errors import UserError
from psyolo.utils.imports import import_optional

_cores: list[Any] = []
# The bindings initialize their NumPy support on first use, and deadlock if two threads do so at once.
_first_inference_lock, _has_inferred = threading.Lock(), threading.Event()


class OpenVinoBackend(CpuBackend):
    """Runs the .xml file at `path`. `precision` is auto, fp32 or bf16."""

    name = "openvino"

    def __init__(self, path: Path, precision: str, device: str = "auto") -> None:
        openvino, self.core = import_runtime(), _get_core()
        model = self.core.read_model(path)
        has_bf16 = "BF16" in self.core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        if precision == "fp16" or (precision == "bf16" and not has_bf16):
            raise UserError(f"OpenVINO does not support `precision` {precision} on this CPU.")
        self._use_bf16 = has_bf16 and precision != "fp32"
        super().__init__(_parse_metadata(model, path), "bfloat16" if self._use_bf16 else "float32", device)
        processor = openvino.preprocess.PrePostProcessor(model)
        processor.input().tensor().set_layout(openvino.Layout("NHWC"))
        processor.input().model().set_layout(openvino.Layout("NCHW"))
        self.model = processor.build()

    def _compile_model(self, shape: tuple[int, ...], worker_count: int) -> queue.Queue[Any]:
        """Return a queue of one request per worker."""
        model = self.model.clone()
        model.reshape(list(shape))
        options = {
            "INFERENCE_PRECISION_HINT": "bf16" if self._use_bf16 else "f32",
            "INFERENCE_NUM_THREADS": self.thread_count,
            "ENABLE_CPU_PINNING": False,  # decoding and writing share the cores
            "NUM_STREAMS": str(min(worker_count, self.thread_count)),
        }
        compiled_model = self.core.compile_model(model, "CPU", options)
        idle_requests: queue.Queue[Any] = queue.Queue()
        for _ in range(worker_count):
            idle_requests.put(compiled_model.create_infer_request())
        return idle_requests

    def _run_model(self, compiled_model: queue.Queue[Any], images: np.ndarray) -> list[Any]:
        # The first convolution reads channels-last floats directly. From uint8, OpenVINO transposes twice.
        rows = images.reshape(-1, images.shape[2] * 3)
        inputs = cv2.addWeighted(rows, 1 / 255, rows, 0, 0, dtype=cv2.CV_32F).reshape(images.shape)
        request = compiled_model.get()
        try:
            with nullcontext() if _has_inferred.is_set() else _first_inference_lock:
                outputs = request.infer([inputs], share_inputs=True).to_tuple()
                _has_inferred.set()
            return list(outputs)
        finally:
            compiled_model.put(request)


def import_runtime() -> Any:
    """Return the openvino module."""
    return import_optional("openvino", "openvino")


def read_metadata(path: Path) -> ExportMetadata:
    """Read the metadata of the .xml file `path`."""
    return _parse_metadata(_get_core().read_model(path), path)


def export_model(
    proto: Any, metadata_json: str, path: Path, calibration_batches: Sequence[np.ndarray]
) -> None:
    """Write `proto` to the .xml file `path` and its .bin file, in INT8 if there are `calibration_batches`."""
    # Convert before quantizing: OpenVINO miscomputes an ONNX graph that splits a quantized tensor.
    graph = _get_core().read_model(proto.SerializeToString())
    if calibration_batches:
        nodes = list(map(_describe_operation, graph.get_ordered_ops()))
        try:
            graph = quantize_model(graph, nodes, calibration_batches)
        finally:
            _get_core(create_new=True)  # NNCF creates and frees many
    graph.set_rt_info(metadata_json, [METADATA_KEY])
    import_runtime().serialize(graph, path, path.with_suffix(".bin"))


def _parse_metadata(model: Any, path: Path) -> ExportMetadata:
    return ExportMetadata.from_json(model.get_rt_info([METADATA_KEY]).astype(str), path)


def _describe_operation(operation: Any) -> GraphNode:
    inputs = [value.get_node().get_name() for value in operation.input_values()]
    return GraphNode(operation.get_friendly_name(), operation.get_type_name(), inputs, [operation.get_name()])


def _get_core(*, create_new: bool = False) -> Any:
    """Return an openvino.Core that is never freed.

    A Core installs an alternate signal stack, and its destructor restores the previous one, even if that
    has been freed. The next SIGINT or SIGCHLD then crashes the process. `create_new` installs a valid stack.
    """
    if create_new or not _cores:
        _cores.append(import_runtime().Core())
        _cores[-1].get_property("CPU", "FULL_DEVICE_NAME")  # loads the plugin that installs the stack
    return _cores[-1]
