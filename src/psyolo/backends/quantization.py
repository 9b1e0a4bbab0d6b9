"""Post-training INT8 quantization with NNCF."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from psyolo.backends.exported import convert_to_float_input
from psyolo.utils.imports import import_optional, suppress_library_output


class GraphNode(NamedTuple):
    """An ONNX or OpenVINO operation, with the names of the values that it reads and writes."""

    name: str
    operator: str
    inputs: Sequence[str]
    outputs: Sequence[str]


def describe_onnx_nodes(proto: Any) -> list[GraphNode]:
    """Return the nodes of an onnx.ModelProto, in topological order."""
    return [GraphNode(node.name, node.op_type, node.input, node.output) for node in proto.graph.node]


def quantize_model(model: Any, nodes: Sequence[GraphNode], calibration_batches: Sequence[np.ndarray]) -> Any:
    """Quantize an ONNX or OpenVINO model, except for its output convolutions and the box decoding.

    `nodes` is its graph in topological order. `calibration_batches` are uint8 [batch, height, width, 3].
    """
    nncf = import_optional("nncf", "int8")
    import_optional("onnxruntime", "int8")
    dataset = nncf.Dataset(calibration_batches, lambda images: {"images": convert_to_float_input(images)})
    with suppress_library_output():
        return nncf.quantize(
            model,
            dataset,
            preset=nncf.QuantizationPreset.MIXED,
            subset_size=len(calibration_batches),
            ignored_scope=nncf.IgnoredScope(find_output_nodes(nodes), validate=False),
        )


def find_output_nodes(nodes: Sequence[GraphNode]) -> list[str]:
    """Return the names of the nodes that no convolution depends on. `nodes` is in topological order."""
    convolution_inputs: set[str] = set()  # direct or transitive
    names = []
    for node in reversed(nodes):
        is_hidden = not convolution_inputs.isdisjoint(node.outputs)
        if is_hidden or node.operator in ("Conv", "Convolution", "GroupConvolution"):
            convolution_inputs.update(node.inputs)
        if not is_hidden:
            names.append(node.name)
    return names
