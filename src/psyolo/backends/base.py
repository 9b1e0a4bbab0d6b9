"""The interface of a backend, and the table of export formats."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from psyolo.backends import onnx, openvino, tensorrt
from psyolo.backends.exported import EmbeddedNms, ExportMetadata
from psyolo.checkpoint.weights import ModelMetadata
from psyolo.errors import UserError
from psyolo.structures import Predictions


class Backend(Protocol):
    """A model in one runtime."""

    name: str
    metadata: ModelMetadata
    precision: str  # float32, bfloat16, float16 or int8
    requires_nms: bool  # false if the model predicts one box per object, or has NMS inside

    @property
    def device(self) -> Any:
        """A torch.device for PyTorch and TensorRT, and "cpu" for the other runtimes."""

    @property
    def input_shape(self) -> tuple[int, int, int] | None:
        """The (batch, height, width) of a fixed-shape export. A call may have another batch size."""

    @property
    def embedded_nms(self) -> EmbeddedNms | None:
        """The thresholds that an export with NMS inside has applied to its predictions."""

    def __call__(self, images: Any) -> Predictions:
        """Predict on RGB uint8 `images` [batch, height, width, 3]. The next call may overwrite the result.

        ONNX Runtime and OpenVINO take and return NumPy arrays. PyTorch and TensorRT take an array or a
        tensor, and return tensors on `device`.
        """
        ...


class ExportFormat(NamedTuple):
    """The writer and the runtime of one file format."""

    suffixes: tuple[str, ...]  # of all files of an export; the first is that of the file to load
    import_runtime: Callable[[], Any]  # raises a UserError if the format is unusable on this machine
    # (onnx.ModelProto, metadata as JSON, path, uint8 calibration batches: none for a float export)
    export_model: Callable[[Any, str, Path, Sequence[np.ndarray]], None]
    read_metadata: Callable[[Path], ExportMetadata]
    load_backend: Callable[[Path, str, str], Backend]  # (path, precision, device)

    def get_model_path(self, path: Path) -> Path:
        """Return the file to load. A `path` without this format's suffix is the export's directory."""
        return path if path.suffix.lower() == self.suffixes[0] else path / f"model{self.suffixes[0]}"


# Each key is also the name of the pip extra that installs the format's libraries.
EXPORT_FORMATS = {
    name: ExportFormat(suffixes, module.import_runtime, module.export_model, module.read_metadata, backend)  # type: ignore[arg-type]
    for name, suffixes, module, backend in [
        ("onnx", (".onnx",), onnx, onnx.OnnxBackend),
        ("openvino", (".xml", ".bin"), openvino, openvino.OpenVinoBackend),
        ("tensorrt", (".engine",), tensorrt, tensorrt.TensorRtBackend),
    ]
}


def infer_format_name(path: Path) -> str | None:
    """Return the key of the export format that the suffix of `path` implies, if any."""
    return {value.suffixes[0]: name for name, value in EXPORT_FORMATS.items()}.get(path.suffix.lower())


def find_export_paths(path: Path) -> list[Path]:
    """Return the model files at `path`, which is a file or an export's directory."""
    return [file for value in EXPORT_FORMATS.values() if (file := value.get_model_path(path)).is_file()]


def load_export(path: Path, precision: str, device: str = "auto") -> Backend:
    """Load the model file of an export. `precision` is auto, fp32, bf16 or fp16."""
    with _report_corrupt_file(path):
        return EXPORT_FORMATS[infer_format_name(path) or ""].load_backend(path, precision, device)


def read_export_metadata(path: Path) -> ExportMetadata:
    """Read the metadata of an export's model file, without compiling the model or using a GPU."""
    with _report_corrupt_file(path):
        return EXPORT_FORMATS[infer_format_name(path) or ""].read_metadata(path)


@contextlib.contextmanager
def _report_corrupt_file(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception:  # the runtimes have no common exception type
        raise UserError(f"{path} is not a model that psyolo exported, or it is corrupt.") from None
