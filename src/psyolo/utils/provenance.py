"""The record of the code, library versions and hardware that produced a result."""

import hashlib
import platform
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import Any

import cv2
import torch

from psyolo.utils.device import get_cpu_count, get_device_name

_PACKAGE_DIRECTORY = Path(__file__).parents[1]


def collect_provenance(device: torch.device) -> dict[str, Any]:
    """Return the "code", "versions" and "hardware" entries that runs and benchmarks on `device` record."""
    libraries = {name: version(name) for name in ("psyolo", "torch", "numpy", "albumentations", "pillow")}
    versions: dict[str, Any] = libraries | {"opencv": cv2.__version__, "python": platform.python_version()}
    if device.type == "cuda":
        versions |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return {
        "code": {"commit": _get_git_commit(), "source_sha256": compute_source_hash()},
        "versions": versions,
        "hardware": {
            "device": get_device_name(device),
            "cpu": get_device_name(torch.device("cpu")),
            "cores": get_cpu_count(),
            "system": platform.platform(),
        },
    }


def _get_git_commit() -> str | None:
    """Return None outside a Git checkout. An installed wheel is identified by its source hash."""
    checkout = _PACKAGE_DIRECTORY.parents[1]
    if _PACKAGE_DIRECTORY.parent.name != "src" or not (checkout / ".git").exists() or not shutil.which("git"):
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip() or None


def compute_source_hash() -> str:
    """Return a hash of all Python files in the package."""
    source = b"".join(path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")))
    return hashlib.sha256(source).hexdigest()[:16]
