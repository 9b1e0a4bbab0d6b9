"""CUDA graph capture. The models' kernels are so short that launching them from Python is the bottleneck."""

import gc
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

# PyTorch supports one capture at a time in a process. Destroying a graph also frees memory, so it waits too.
_CAPTURE_LOCK = threading.RLock()


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The collector could free a dropped model's graph, which fails a CUDA capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class CudaGraphRunner:
    """Captures `function` once for each combination of input shapes, then replays the graph.

    `function` takes tensors, and keyword arguments that are constants of the graph. It must not synchronize
    with the host, and every other tensor that it reads or writes must keep its address. Its result is valid
    until the next call.
    """

    def __init__(self, function: Callable[..., Any], device: torch.device) -> None:
        self.function = function
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.known_keys: set[Hashable] = set()
        self.thread_state = threading.local()
        self.graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}

    def __call__(self, *inputs: Tensor, **constants: Hashable) -> Any:
        key = (*(tensor.shape for tensor in inputs), *constants.items())
        if key not in self.known_keys:
            self.known_keys.add(key)
            with _CAPTURE_LOCK:
                self.graphs.clear()  # frees their memory for the eager call
        # Autotuning, compilation and the creation of cuDNN and cuBLAS handles cannot be captured. PyTorch
        # keeps the handles and cuDNN's plans per thread, so the thread that captures must have run eagerly.
        warmed_up_keys = vars(self.thread_state).setdefault("warmed_up_keys", set())
        if key not in self.graphs and key not in warmed_up_keys:
            warmed_up_keys.add(key)
            device_inputs = [tensor.to(self.device, non_blocking=True) for tensor in inputs]
            return self.function(*device_inputs, **constants)
        if key not in self.graphs:
            # torch.cuda.graph synchronizes the current device, which would otherwise be GPU 0.
            with _CAPTURE_LOCK, _pause_garbage_collection(), torch.cuda.device(self.device):
                graph = torch.cuda.CUDAGraph()
                static_inputs = [torch.empty_like(tensor, device=self.device) for tensor in inputs]
                memory_pool = next((other.pool() for other, _, _ in self.graphs.values()), None)
                # "thread_local" lets the data loader's thread pin memory during the capture.
                with torch.cuda.graph(graph, memory_pool, self.stream, "thread_local"):
                    self.graphs[key] = graph, static_inputs, self.function(*static_inputs, **constants)
        graph, static_inputs, result = self.graphs[key]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor, non_blocking=True)
        graph.replay()
        return result
