"""A stand-in for the tensorrt module, and checks of TensorRT's documented constraints on a graph."""

import ctypes
from types import SimpleNamespace

import numpy as np
import onnx
from onnx.numpy_helper import to_array

from psyolo.backends.onnx import create_session


def check_tensorrt_graph(proto):
    """Assert strong typing, float32 inputs and outputs, and the rules of explicit quantization."""
    onnx.checker.check_model(proto, full_check=True)  # a node's inputs agree in type
    graph = onnx.shape_inference.infer_shapes(proto).graph
    assert {value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)} == {
        onnx.TensorProto.FLOAT
    }
    constants = {tensor.name: to_array(tensor) for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        if node.op_type == "DequantizeLinear":
            quantizer = producers[node.input[0]]
            assert (quantizer.op_type, quantizer.input[1:]) == ("QuantizeLinear", node.input[1:])
            scale, zero_point = (constants[name] for name in node.input[1:])
            assert zero_point.dtype == np.int8 and not zero_point.any()
            assert (scale > 0).all() and np.isfinite(scale).all()
            weight = constants.get(quantizer.input[0])
            assert scale.shape == zero_point.shape == (() if weight is None else weight.shape[:1])
            assert node.attribute[0].i == 0  # the axis of the output channels
        elif node.op_type == "Conv":
            is_quantized = [
                name in producers and producers[name].op_type == "DequantizeLinear" for name in node.input
            ]
            assert is_quantized[0] == is_quantized[1] and not any(is_quantized[2:])  # the bias stays in float


class FakeEngine:
    """An engine and its execution context. The plan is an ONNX graph, and the addresses are host memory."""

    def __init__(self, plan):
        self.session, self.buffers = create_session(plan, 1), {}

    def create_execution_context(self):
        return self

    def get_tensor_shape(self, name):
        return next(v.shape for v in self.session.get_inputs() + self.session.get_outputs() if v.name == name)

    def set_tensor_address(self, name, address):
        pointer = ctypes.cast(address, ctypes.POINTER(ctypes.c_float))
        self.buffers[name] = np.ctypeslib.as_array(pointer, self.get_tensor_shape(name))

    def execute_async_v3(self, stream_handle):
        self.buffers["boxes"][:], self.buffers["scores"][:] = self.session.run(
            None, {"images": self.buffers["images"]}
        )
        return True


def make_fake_tensorrt():
    """Return a module with the calls that psyolo makes. It tests psyolo's side of them, not TensorRT."""

    class Runtime:
        engine_host_code_allowed = True  # TensorRT's default is false, which psyolo must not rely on

        def __init__(self, logger):
            pass

        def deserialize_cuda_engine(self, plan):
            assert not self.engine_host_code_allowed
            return FakeEngine(plan) if plan else None

    def create_parser(network, logger):
        return SimpleNamespace(parse=lambda model_bytes: network.extend(model_bytes) is None)

    builder = SimpleNamespace(
        create_network=bytearray,
        create_builder_config=dict,
        build_serialized_network=lambda network, config: network,
    )
    logger_type = type("Logger", (int,), {"ERROR": 1})
    return SimpleNamespace(
        __version__="0",
        Logger=logger_type,
        Runtime=Runtime,
        OnnxParser=create_parser,
        Builder=lambda logger: builder,
    )
