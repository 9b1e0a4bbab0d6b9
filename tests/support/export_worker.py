"""Exports to the working directory, in a process with blocked sockets: OPENVINO_EXPORT WEIGHTS DATA.

NNCF disables its telemetry under pytest, and a stale OpenVINO signal stack crashes the whole process.
"""

import contextlib
import gc
import signal
import sys
from unittest import mock


@contextlib.contextmanager
def cache_onnx_conversion():
    """Make all exports reuse the first ONNX conversion, which takes most of an export's time."""
    from psyolo.backends import conversion

    convert_to_onnx, cache = conversion.convert_to_onnx, []

    def convert_once(*arguments):
        if not cache:
            cache.append(convert_to_onnx(*arguments))
        return type(cache[0]).FromString(cache[0].SerializeToString())

    with mock.patch.object(conversion, "convert_to_onnx", convert_once):
        yield


def block_connections(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        print("CONNECTION", arguments, flush=True)  # a library may catch the exception
        raise PermissionError(event)


def raise_handled_signal(step_name):
    gc.collect()
    previous_handler = signal.signal(
        signal.SIGINT, lambda *_: print(f"SIGINT handled after {step_name}", flush=True)
    )
    signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, previous_handler)


def run_exports(openvino_export, weights, data):
    import psyolo
    from psyolo.cli.main import main

    first_predictor, second_predictor = psyolo.load(openvino_export), psyolo.load(openvino_export)
    del first_predictor
    gc.collect()
    del second_predictor
    raise_handled_signal("loading")

    with cache_onnx_conversion():
        main(["export", "visdrone-quarter-n"])
        main(["export", weights, "--int8", "--data", data, "--out", "int8.onnx"])
        psyolo.export(weights, "openvino", int8=True, data=data)
    raise_handled_signal("calibration")
    print("openvino_telemetry:", sys.modules["openvino_telemetry"])


if __name__ == "__main__":
    sys.addaudithook(block_connections)
    run_exports(*sys.argv[1:])
