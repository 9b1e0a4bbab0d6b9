"""Device selection and graph capture, with torch.cuda mocked."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from psyolo.errors import UserError
from psyolo.utils import device
from psyolo.utils.cuda_graph import CudaGraphRunner
from psyolo.utils.device import resolve_device, resolve_dtype

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_100"]


@pytest.fixture(autouse=True)
def empty_warning_cache():
    device._warn_once.cache_clear()


def mock_gpu(monkeypatch, capability=(9, 0), architectures=ARCHITECTURES, is_available=True, version="13.0"):
    monkeypatch.setattr(torch.version, "cuda", version)
    monkeypatch.setattr(device.shutil, "which", lambda name: name)
    results = {"is_available": is_available, "device_count": 1, "get_device_capability": capability}
    for name, result in (results | {"get_arch_list": architectures, "get_device_name": "GPU"}).items():
        monkeypatch.setattr(torch.cuda, name, mock.Mock(return_value=result))


@pytest.mark.parametrize(
    "gpu", [{}, {"capability": (8, 9)}, {"capability": (12, 0), "architectures": ["sm_90", "compute_90"]}]
)
def test_supported_gpu_is_selected(monkeypatch, gpu):
    mock_gpu(monkeypatch, **gpu)
    assert [str(resolve_device(name)) for name in ("auto", "cuda:0")] == ["cuda", "cuda:0"]
    with pytest.raises(UserError, match="finds 1 CUDA"):
        resolve_device("cuda:1")


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ({"capability": (6, 1)}, "Install the build for CUDA 12.6"),
        ({"capability": (12, 0)}, "Install the build for the latest CUDA"),
        ({"is_available": False}, "cannot initialize CUDA 13.0. Install a driver"),
        ({"is_available": False, "version": None}, "Install a CUDA build"),
    ],
)
def test_unusable_gpu_names_what_to_install(monkeypatch, caplog, gpu, expected):
    mock_gpu(monkeypatch, **gpu)
    with pytest.raises(UserError, match=expected):
        resolve_device("cuda")
    assert resolve_device("auto").type == "cpu"
    assert expected in caplog.text


def test_mps_is_accepted_where_available_and_marked_as_not_run(monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match="requires an Apple GPU"):
        resolve_device("mps")
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve_dtype("auto", resolve_device("mps")) == torch.float32
    assert "has not been run on mps" in caplog.text


def test_graphs_are_captured_one_at_a_time_on_their_device(monkeypatch):
    events = []

    @contextlib.contextmanager
    def record_context(name):
        events.append(f"enter {name}")
        time.sleep(0.02)
        yield
        events.append(f"exit {name}")

    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", mock.Mock())
    monkeypatch.setattr(torch.cuda, "device", record_context)
    monkeypatch.setattr(torch.cuda, "graph", lambda *args: record_context("capture"))
    runners = [CudaGraphRunner(torch.neg, torch.device("cpu")) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda runner: [runner(torch.ones(1)) for _ in range(3)], runners))
    assert events == ["enter cpu", "enter capture", "exit capture", "exit cpu"] * 2


def test_graph_is_captured_by_thread_that_ran_eagerly_and_replayed_by_any(monkeypatch):
    for name in ("Stream", "CUDAGraph", "device", "graph"):
        monkeypatch.setattr(torch.cuda, name, mock.MagicMock())
    runner, counts = CudaGraphRunner(torch.neg, torch.device("cpu")), []
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second, ThreadPoolExecutor(1) as third:
        for pool in (first, second, first, second, third):
            pool.submit(runner, torch.ones(1)).result()
            counts.append((torch.cuda.graph.call_count, torch.cuda.CUDAGraph.return_value.replay.call_count))
    assert counts == [(0, 0), (0, 0), (1, 1), (1, 2), (1, 3)]
