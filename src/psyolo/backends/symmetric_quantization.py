"""Post-training INT8 quantization of a float16 ONNX graph, in the form that TensorRT requires.

TensorRT has no calibrator. It takes pairs of QuantizeLinear and DequantizeLinear nodes with signed integers,
a zero point of 0 and constant positive scales: one per activation, and one per output channel of a weight.
"""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx.helper import make_node
from onnx.numpy_helper import from_array, to_array

from psyolo.backends.exported import convert_to_float_input, get_thread_count
from psyolo.backends.onnx import create_session
from psyolo.backends.quantization import describe_onnx_nodes, find_output_nodes

_INT8_MAX = 127


def insert_quantization_nodes(proto: Any, calibration_batches: Sequence[np.ndarray]) -> Any:
    """Return a copy of `proto` that quantizes the input and the weight of its hidden convolutions.

    Output and grouped convolutions stay in float16. `calibration_batches` are uint8 images.
    """
    proto = copy.deepcopy(proto)
    graph, output_nodes = proto.graph, set(find_output_nodes(describe_onnx_nodes(proto)))
    weights = {tensor.name: tensor for tensor in graph.initializer}
    convolutions = {
        node.name: node
        for node in graph.node
        if node.op_type == "Conv"
        and node.name not in output_nodes
        and node.input[1] in weights
        and all(attribute.i == 1 for attribute in node.attribute if attribute.name == "group")
    }
    activation_names = list(dict.fromkeys(node.input[0] for node in convolutions.values()))
    ranges = _measure_ranges(proto, activation_names, calibration_batches)
    for node in convolutions.values():
        ranges[node.input[1]] = np.abs(to_array(weights[node.input[1]])).max((1, 2, 3))

    nodes = []
    for node in graph.node:
        if node.name in convolutions:
            for index, name in enumerate(node.input[:2]):
                if name in ranges:  # the first consumer adds the pair
                    nodes += _make_quantization_pair(graph, name, ranges.pop(name))
                node.input[index] = f"{name}/dequantized"
        nodes.append(copy.deepcopy(node))
    del graph.node[:]
    graph.node.extend(nodes)
    return proto


def _measure_ranges(proto: Any, names: Sequence[str], batches: Sequence[np.ndarray]) -> dict[str, Any]:
    """Return the maximum magnitude of each tensor in `names`, averaged over `batches` to damp outliers."""
    proto, output_names = copy.deepcopy(proto), [f"{name}/range" for name in names]
    for name, output_name in zip(names, output_names, strict=True):
        proto.graph.node.extend(
            [
                make_node("Cast", [name], [f"{name}/float"], to=onnx.TensorProto.FLOAT),
                make_node("Abs", [f"{name}/float"], [f"{name}/magnitude"]),
                make_node("ReduceMax", [f"{name}/magnitude"], [output_name], keepdims=0),
            ]
        )
        proto.graph.output.add(name=output_name)
    session = create_session(proto.SerializeToString(), get_thread_count())
    maxima = [session.run(output_names, {"images": convert_to_float_input(batch)}) for batch in batches]
    return dict(zip(names, np.mean(maxima, 0), strict=True))


def _make_quantization_pair(graph: Any, name: str, max_magnitude: Any) -> list[Any]:
    """Return the nodes from `name` to `name`/dequantized, and add their constants to `graph`."""
    scale = np.maximum(np.float32(max_magnitude) / _INT8_MAX, np.finfo(np.float16).smallest_normal)
    constants: dict[str, Any] = {
        f"{name}/scale": np.array(scale, np.float16),
        f"{name}/zero": np.zeros_like(scale, np.int8),
    }
    graph.initializer.extend(from_array(value, key) for key, value in constants.items())
    return [
        make_node("QuantizeLinear", [name, *constants], [f"{name}/quantized"], axis=0),
        make_node("DequantizeLinear", [f"{name}/quantized", *constants], [f"{name}/dequantized"], axis=0),
    ]
