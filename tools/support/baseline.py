"""Runs the baseline, Ultralytics, which is AGPL and therefore has separate environments (`make peers`)."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from support.timing import ProcessUsage, run_process

TOOLS_DIRECTORY = Path(__file__).resolve().parents[1]
NUMERICS_VERSION, SPEED_VERSION = "8.3.63", "8.4.277"
# Ultralytics uses half precision and channels-last only on CUDA, where they are its defaults.
TRAIN_SETTINGS = {"defaults": {}, "best": {"cache": "ram", "deterministic": False}}


def get_python_path(environment_name: str) -> Path:
    return TOOLS_DIRECTORY.parent / ".peers" / environment_name / "bin" / "python"


def add_python_option(parser: argparse.ArgumentParser, version: str) -> None:
    """Add --peer, which is parsed into `baseline_python`."""
    parser.add_argument(
        "--peer",
        dest="baseline_python",
        metavar="PYTHON",
        type=Path,
        default=get_python_path(version),
        help=f"the interpreter that has Ultralytics (default: that of `make peers` with {version})",
    )


def require_python(python_path: Path) -> Path:
    """Return `python_path` as an absolute path, or exit if it does not exist."""
    if not python_path.exists():
        sys.exit(f"{python_path} does not exist. Run `make peers`, or pass --peer PYTHON.")
    return python_path.absolute()


def make_environment(temporary_directory: Path) -> dict[str, str]:
    """Return variables that disable network access and keep caches and settings in `temporary_directory`."""
    (temporary_directory / "settings").mkdir(exist_ok=True)
    return os.environ | {
        "YOLO_OFFLINE": "true",
        "YOLO_AUTOINSTALL": "false",
        "YOLO_CONFIG_DIR": str(temporary_directory / "settings"),
        "XDG_CACHE_HOME": str(temporary_directory / "cache"),
        "ORT_DISABLE_TELEMETRY": "1",
        "NO_ALBUMENTATIONS_UPDATE": "1",
    }


def call_function(
    python_path: Path, qualified_name: str, temporary_directory: Path, **arguments: Any
) -> tuple[Any, ProcessUsage]:
    """Call MODULE.FUNCTION of this package in another interpreter, and return its result and resource usage.

    `arguments` and the result must be JSON-serializable.
    """
    result_path = temporary_directory / "result.json"
    command = [require_python(python_path), "-m", "support.baseline_worker", qualified_name, result_path]
    environment = make_environment(temporary_directory) | {"PYTHONPATH": str(TOOLS_DIRECTORY)}
    usage = run_process([*command, json.dumps(arguments)], environment)
    return json.loads(result_path.read_text()), usage
