"""Device and precision selection, and the process-wide settings for training and benchmarks."""

import functools
import importlib.util
import logging
import re
import shutil
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path

import torch

from psyolo.errors import UserError
from psyolo.utils.host import disable_malloc_trim
from psyolo.utils.host import get_cpu_count as get_cpu_count
from psyolo.utils.text import format_count

logger = logging.getLogger(__name__)

_INSTALL_URL = "https://pytorch.org/get-started/locally/"
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_THREAD_COUNT_LOCK = threading.Lock()


def resolve_device(name: str = "auto") -> torch.device:
    """Return the device for auto, cpu, mps, cuda or cuda:N. Raises UserError if it is unknown or unusable.

    auto selects the current CUDA device, or else the CPU, and logs the cause if that leaves a GPU unused.
    """
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]*))?", name):
        raise UserError(f"Unknown device '{name}'. Choose auto, cpu, mps, cuda or cuda:N.")
    if name == "auto":
        if problem := _diagnose_cuda(None):
            _warn_once(f"Using the CPU. {problem}")
        elif torch.cuda.is_available():
            return torch.device("cuda")
        elif torch.backends.mps.is_available():
            _warn_once("Using the CPU. `device` mps selects the Apple GPU, on which psyolo has not been run.")
        return torch.device("cpu")
    if name == "mps":
        if not torch.backends.mps.is_available():
            raise UserError("Cannot use 'mps': it requires an Apple GPU, and the macOS build of PyTorch.")
        _warn_once("psyolo has not been run on mps. Compare its results with those of `device` cpu.")
    elif name != "cpu":
        index = int(name.removeprefix("cuda:")) if ":" in name else None
        if problem := _diagnose_cuda(index):
            raise UserError(f"Cannot use '{name}'. {problem}")
        if (index or 0) >= torch.cuda.device_count():
            raise UserError(f"Cannot use '{name}': PyTorch finds {torch.cuda.device_count()} CUDA devices.")
    return torch.device(name)


def _diagnose_cuda(index: int | None) -> str | None:
    """Return why PyTorch cannot use GPU `index` and what to install; None if it can, or if there is none."""
    if torch.version.cuda is None:
        if torch.cuda.is_available() or not shutil.which("nvidia-smi"):  # a ROCm build, or no NVIDIA driver
            return None
        return f"PyTorch {torch.__version__} is built without CUDA. Install a CUDA build from {_INSTALL_URL}"
    if (index or 0) >= torch.cuda.device_count():
        return None
    # device_count() asks NVML, which also works with a driver that is too old for the CUDA runtime.
    if not torch.cuda.is_available():
        return (
            f"The NVIDIA driver cannot initialize CUDA {torch.version.cuda}. Install a driver for that "
            f"version, or from {_INSTALL_URL} a PyTorch build for the CUDA version that nvidia-smi shows."
        )
    major, minor = torch.cuda.get_device_capability(index)
    capability, targets = (
        10 * major + minor,
        re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list())),
    )
    # Machine code (sm) runs on later GPUs of its major version, and PTX (compute) on all later GPUs.
    if not targets or any(
        int(version) <= capability and (kind == "compute" or int(version) // 10 == major)
        for kind, version in targets
    ):
        return None
    is_too_old = all(capability < int(version) for _, version in targets)
    build = "CUDA 12.6, which supports 5.0 and later," if is_too_old else "the latest CUDA"
    return (
        f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)} (compute "
        f"capability {major}.{minor}). Install the build for {build} from {_INSTALL_URL}"
    )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def resolve_dtype(name: str, device: torch.device) -> torch.dtype:
    """Return the dtype for auto, fp32, bf16 or fp16. auto selects bf16 only with hardware support."""
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    if device.type == "mps":
        return torch.float32
    capabilities = torch.cpu.get_capabilities()
    has_native_bf16 = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return torch.bfloat16 if has_native_bf16 else torch.float32


def can_compile(device: torch.device) -> bool:
    """Return whether Triton supports `device`, and has the C compiler and Python header that it needs."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device) >= (8, 0)
        and importlib.util.find_spec("triton") is not None
        and any(map(shutil.which, ("gcc", "clang")))
        and Path(sysconfig.get_path("include"), "Python.h").exists()
    )


def divide_torch_threads(max_worker_count: int) -> tuple[int, Callable[[], None]]:
    """Return a worker count, and the initializer that gives a worker its part of the intra-op threads."""
    with _THREAD_COUNT_LOCK:
        thread_count = torch.get_num_threads()
    worker_count = min(thread_count, max_worker_count)

    def initialize_worker() -> None:
        with _THREAD_COUNT_LOCK:
            default_count = torch.get_num_threads()  # also runs the lazy initialization, which sets the count
            torch.set_num_threads(thread_count // worker_count)
            # That also changed the default of new threads. Another thread restores only the default.
            thread = threading.Thread(target=torch.set_num_threads, args=[default_count])
            thread.start()
            thread.join()

    return worker_count, initialize_worker


def synchronize_device(device: torch.device) -> None:
    """Block until all work queued on `device` has finished."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def get_device_name(device: torch.device | str) -> str:
    """Return the GPU model, or the CPU model with PyTorch's thread count."""
    device = torch.device(device)
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (mps)"
    cpu_name = torch.cpu.get_capabilities().get("cpu_name", "CPU")
    return f"{cpu_name}, {format_count(torch.get_num_threads(), 'thread')}"


def configure_training_device(device: torch.device) -> None:
    """Change the process-wide allocator and CUDA settings for training on `device`."""
    disable_malloc_trim()
    if device.type == "cuda":
        if device.index is not None:
            torch.cuda.set_device(device)  # otherwise pinning memory creates a context on GPU 0
        torch.backends.cudnn.allow_tf32 = False  # TF32 would truncate the mantissa of fp32 convolutions
