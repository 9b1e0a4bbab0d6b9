"""Conversion of a PyTorch model to the ONNX graph that every export format starts from."""

from typing import Any

import torch
from torch import Tensor

from psyolo.backends.pytorch import InferenceModel
from psyolo.errors import UserError, format_error
from psyolo.models.architectures.base import DetectionModel
from psyolo.models.config import SIZE_DIVISOR
from psyolo.ops.box_coders import DistributionBoxCoder
from psyolo.structures import Predictions
from psyolo.utils.imports import import_optional, suppress_library_output

OPSET_VERSION = 18
FLOAT16_OPSET_VERSION = 19  # the first in which QuantizeLinear takes float16


class MatMulBoxCoder(DistributionBoxCoder):
    """Decodes the same boxes with one matrix product. The CPU runtimes are slow at a softmax of 16 values."""

    def __init__(self, bin_count: int) -> None:
        super().__init__(bin_count)
        sides = torch.eye(4).repeat_interleave(bin_count, 0)
        bins = torch.arange(bin_count).repeat(4)[:, None]
        self.sum_matrix = torch.cat([sides * bins, sides], 1)  # each side's weighted sum, then its plain sum

    def decode_boxes(self, box_regression: Tensor, anchor_points: Tensor) -> Tensor:
        logits = self._split_sides(box_regression)
        sums = (logits - logits.amax(-1, keepdim=True)).exp().flatten(-2) @ self.sum_matrix
        distances = sums[..., :4] / sums[..., 4:]
        return torch.cat([anchor_points - distances[..., :2], anchor_points + distances[..., 2:]], -1)


class ExportModel(InferenceModel):
    """Computes in `dtype`, with float32 input, box decoding and outputs."""

    def __init__(self, model: DetectionModel, dtype: torch.dtype) -> None:
        super().__init__(model)
        self.dtype = dtype
        self.to(dtype)
        if type(box_coder := getattr(self.model, "box_coder", None)) is DistributionBoxCoder:
            self.model.box_coder = MatMulBoxCoder(box_coder.bin_count)  # type: ignore[assignment]

    def forward(self, images: Tensor) -> Predictions:
        return super().forward(images.to(self.dtype))


def convert_to_onnx(
    model: DetectionModel, extra: str, input_shape: tuple[int, int, int] | None = None, float16: bool = False
) -> Any:
    """Return an onnx.ModelProto from `images` [batch, 3, height, width] in 0..1 to `boxes` and `scores`.

    Without `input_shape`, batch size, height and width are dynamic. `extra` is the pip extra to suggest if a
    library is missing.
    """
    import_optional("onnxscript", extra)
    height, width = (SIZE_DIVISOR * torch.export.Dim(name, max=512) for name in ("rows", "columns"))
    dynamic_shapes = None if input_shape else ({0: torch.export.Dim("batch"), 2: height, 3: width},)
    batch_size, *image_size = input_shape or (2, 3 * SIZE_DIVISOR, 5 * SIZE_DIVISOR)
    try:
        with suppress_library_output():
            program = torch.onnx.export(
                ExportModel(model, torch.float16 if float16 else torch.float32).eval(),
                (torch.zeros(batch_size, 3, *image_size),),
                input_names=["images"],
                output_names=["boxes", "scores"],
                dynamic_shapes=dynamic_shapes,
                opset_version=FLOAT16_OPSET_VERSION if float16 else OPSET_VERSION,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ if isinstance(error.__cause__, Exception) else error
        raise UserError(f"PyTorch cannot export this model: {format_error(cause)[:500]}") from error
    assert program
    proto = program.model_proto
    graph = proto.graph
    # PyTorch silently specializes a dimension that Python code reads. Only the channel count may be static.
    static_count = sum(bool(dimension.dim_value) for dimension in graph.input[0].type.tensor_type.shape.dim)
    if dynamic_shapes and static_count > 1:
        raise UserError(
            "A module specializes the model to one input size, probably with len(x) or int(x.shape[n]). "
            "Use x.shape[n] without conversion, or export with `input_shape`."
        )
    # These properties contain stack traces with local paths.
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        del element.metadata_props[:]
    return proto
