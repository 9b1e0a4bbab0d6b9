"""Export to a TensorRT engine, and inference with it on an NVIDIA GPU.

An .engine file has the length of the JSON metadata (4 bytes, little-endian), the metadata, and the plan.
"""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from psyolo.backends.exported import ExportedBackend, ExportMetadata
from psyolo.errors import UserError
from psyolo.structures import Predictions
from psyolo.utils.imports import import_optional

logger = logging.getLogger(__name__)

_LENGTH_BYTE_COUNT = 4


class TensorRtBackend(ExportedBackend):
    """Runs the .engine file at `path` on `device` (auto, cuda or cuda:N), as a CUDA graph."""

    name = "tensorrt"

    def __init__(self, path: Path, precision: str, device: str) -> None:
        with path.open("rb") as file:
            super().__init__(_read_header(file, path), "float16")
            plan = file.read()
        if not device.startswith(("auto", "cuda")):
            raise UserError(f"A TensorRT engine runs on an NVIDIA GPU, not on `device` {device}.")
        if precision == "bf16":
            raise UserError(f"`precision` bf16 has no effect: the engine was built in {self.precision}.")
        if precision == "fp32":  # the default of evaluation
            logger.info(f"{path.name} computes in {self.precision}, in which it was built.")
        tensorrt = import_runtime()

        import torch

        from psyolo.utils.cuda_graph import CudaGraphRunner
        from psyolo.utils.device import resolve_device

        self.device = resolve_device("cuda" if device == "auto" else device)
        with torch.cuda.device(self.device):
            self._runtime = tensorrt.Runtime(_get_logger())
            self._runtime.engine_host_code_allowed = False  # rejects a plan with a plugin or runtime library
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            if self._engine is None:
                raise UserError(
                    f"TensorRT {tensorrt.__version__} cannot load {path}. An engine requires the GPU model "
                    "and TensorRT version that built it, and must contain no host code. Export it again here."
                )
            self._context = self._engine.create_execution_context()
        self._buffers = {}
        for name in ("images", "boxes", "scores"):
            shape = tuple(self._engine.get_tensor_shape(name))
            with torch.inference_mode(False):  # so that they can be written in any mode
                self._buffers[name] = torch.zeros(shape, dtype=torch.float32, device=self.device)
            self._context.set_tensor_address(name, self._buffers[name].data_ptr())
        self._run_graph = CudaGraphRunner(self._run_engine, self.device)

    def __call__(self, images: Any) -> Predictions:
        import torch

        with torch.inference_mode(), torch.cuda.device(self.device):
            batches = torch.as_tensor(images).split(len(self._buffers["images"]))
            if len(batches) == 1:
                return self._run_graph(batches[0])
            results = [[output.clone() for output in self._run_graph(batch)] for batch in batches]
            return Predictions(*map(torch.cat, zip(*results, strict=True)))

    def _run_engine(self, images: Any) -> Predictions:
        """Predict on uint8 `images` on the device, which are at most the engine's batch size."""
        import torch

        inputs, boxes, scores = (buffer[: len(images)] for buffer in self._buffers.values())
        torch.div(images.permute(0, 3, 1, 2), 255, out=inputs)
        if not self._context.execute_async_v3(torch.cuda.current_stream().cuda_stream):
            raise RuntimeError("TensorRT failed to enqueue the engine. Its log above has the cause.")
        return Predictions(boxes, scores)


def import_runtime() -> Any:
    """Return the tensorrt module. Raise a UserError if it is missing, or if there is no CUDA device."""
    tensorrt = import_optional("tensorrt", "tensorrt")
    import torch

    if not torch.cuda.is_available():
        raise UserError(
            "TensorRT requires an NVIDIA GPU, and PyTorch finds no CUDA device. For a CPU, export to ONNX or "
            "OpenVINO."
        )
    return tensorrt


def read_metadata(path: Path) -> ExportMetadata:
    """Read the metadata of the .engine file `path`, without TensorRT."""
    with path.open("rb") as file:
        return _read_header(file, path)


def export_model(
    proto: Any, metadata_json: str, path: Path, calibration_batches: Sequence[np.ndarray]
) -> None:
    """Build the fixed-shape float16 graph `proto` into `path`, in INT8 if there are `calibration_batches`."""
    from psyolo.backends.symmetric_quantization import insert_quantization_nodes

    if calibration_batches:
        proto = insert_quantization_nodes(proto, calibration_batches)
    tensorrt = import_runtime()
    builder = tensorrt.Builder(_get_logger())
    network = builder.create_network()  # strongly typed: the graph's types set the precision
    parser = tensorrt.OnnxParser(network, _get_logger())
    if not parser.parse(proto.SerializeToString()):
        raise UserError(f"TensorRT cannot import this model: {parser.get_error(0)}")
    plan = builder.build_serialized_network(network, builder.create_builder_config())
    if plan is None:
        raise UserError("TensorRT cannot build an engine for this model. Its log above has the cause.")
    header = metadata_json.encode()
    path.write_bytes(len(header).to_bytes(_LENGTH_BYTE_COUNT, "little") + header + memoryview(plan))


def _read_header(file: BinaryIO, path: Path) -> ExportMetadata:
    length = int.from_bytes(file.read(_LENGTH_BYTE_COUNT), "little")
    return ExportMetadata.from_json(file.read(min(length, path.stat().st_size)), path)


@functools.cache
def _get_logger() -> Any:
    """Return the logger of all builders and runtimes. TensorRT keeps the first one for the whole process."""
    tensorrt = import_runtime()
    return tensorrt.Logger(tensorrt.Logger.ERROR)
