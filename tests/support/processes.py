"""Helpers for tests of runs that are interrupted, fail, or have several processes."""

import contextlib
import csv
import itertools
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from psyolo.checkpoint.serialization import read_tensors
from psyolo.training import validator
from tests.support.factories import MINIMAL_FLAGS

FAULT_INJECTION_SCRIPT = Path(__file__).with_name("fault_injection.py")
PROCESS_TIMEOUT_SECONDS = 600  # generous: it only turns a hang into a failure


def make_train_arguments(dataset_root, run_directory):
    """Return the CLI arguments that `trained_run_directory` is equivalent to. `run_directory` may be None."""
    output_option = ["--out", run_directory] if run_directory else []
    return ["train", "ps-yolo-n", "--data", dataset_root, *output_option, *MINIMAL_FLAGS]


def read_results(run_directory):
    """Return the rows of results.csv as strings, without the timing columns."""
    rows = csv.DictReader((run_directory / "results.csv").read_text().splitlines())
    return [{column: cell for column, cell in row.items() if "second" not in column} for row in rows]


def assert_same_run(actual_directory, expected_directory):
    """Assert that two runs have bit-identical results and tensors, and that no epoch is logged twice."""
    expected_rows = read_results(expected_directory)
    assert read_results(actual_directory) == expected_rows
    metrics_paths = actual_directory / "metrics.json", expected_directory / "metrics.json"
    assert metrics_paths[0].read_bytes() == metrics_paths[1].read_bytes()
    for file_name in ("last.safetensors", "best.safetensors", "resume.safetensors"):
        actual, expected = load_file(actual_directory / file_name), load_file(expected_directory / file_name)
        assert actual.keys() == expected.keys()
        assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
    events = EventAccumulator(str(actual_directory)).Reload().Scalars("loss/box")
    assert [event.step for event in events] == [int(row["epoch"]) for row in expected_rows]
    assert list_file_names(actual_directory / "pictures") == list_file_names(expected_directory / "pictures")
    assert not list(actual_directory.glob(".*.partial"))


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def snapshot_directory(directory):
    """Return the content of every file below `directory` by path, except lock files."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: path.read_bytes() for path in paths}


def parse_logged_epochs(output):
    return [int(line.split()[1].split("/")[0]) for line in output.splitlines() if line.startswith("Epoch ")]


def count_saved_epochs(run_directory):
    state_path = run_directory / "resume.safetensors"
    return len(read_tensors(state_path, "resume state")[1]["history"]["rows"]) if state_path.exists() else 0


def patch_nth_call(patch, owner, name, call_number, callback):
    """Make the one-based `call_number`-th call of `owner.name` call `callback` first."""
    original, call_numbers = getattr(owner, name), itertools.count(1)

    def call_original(*args, **kwargs):
        if next(call_numbers) == call_number:
            callback()
        return original(*args, **kwargs)

    patch.setattr(owner, name, call_original)


def raise_on_nth_call(patch, owner, name, call_number, error):
    def raise_error():
        raise error

    patch_nth_call(patch, owner, name, call_number, raise_error)


def emulate_half_convolutions(patch):
    """Round inputs and outputs and accumulate in float32, as GPUs do. Most CPUs' half kernels are slow."""
    conv_forward = torch.nn.Conv2d._conv_forward

    def emulate_convolution(self, *tensors):
        if not torch.is_autocast_enabled("cpu"):
            return conv_forward(self, *tensors)
        dtype = torch.get_autocast_dtype("cpu")
        with torch.autocast("cpu", enabled=False):
            rounded = (None if tensor is None else tensor.to(dtype).float() for tensor in tensors)
            return conv_forward(self, *rounded).to(dtype)

    patch.setattr(torch.nn.Conv2d, "_conv_forward", emulate_convolution)


def mock_validation_scores(patch, ap_values):
    """Make the validations during training return the successive `ap_values` as their COCO AP."""
    score_detections, remaining_values = validator.score_detections, iter(ap_values)

    def validate_with_mock_ap(*args):
        metrics = score_detections(*args)
        metrics["coco"]["AP"] = next(remaining_values)
        return metrics

    patch.setattr(validator, "score_detections", validate_with_mock_ap)


@contextlib.contextmanager
def start_process(*command, **options):
    """Start `command` in a new process group, as a shell does, and end that group if the block raises."""
    with subprocess.Popen(
        list(map(str, command)),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    ) as process:
        try:
            yield process
        except BaseException:
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGTERM)  # torchrun forwards it to its ranks
                process.wait(60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise


def run_process(*command, **options):
    """Return the exit status and the output. Waits for child processes too, which share the output pipe."""
    with start_process(*command, **options) as process:
        output, _ = process.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
    return process.returncode, output


def make_loopback_environment():
    """Return environment variables with which torchrun and gloo use a free port on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return os.environ | {
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }


def run_distributed(*command):
    """Run a Python script on two ranks under torchrun, and return its exit status and output."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    return run_process(*torchrun, *command, env=make_loopback_environment())
