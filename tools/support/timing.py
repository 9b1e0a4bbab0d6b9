"""Timing for both sides of a benchmark. The baseline's environment imports this module too."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class ProcessUsage(NamedTuple):
    seconds: float  # wall time
    peak_gigabytes: float  # resident memory of the largest process (Linux)


def measure_median_seconds(function: Callable[[], Any], repeat_count: int) -> float:
    """Return the median wall time of `repeat_count` calls of `function`, after one warmup call."""
    function()
    durations = []
    for _ in range(repeat_count):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def run_process(command: Sequence[Any], environment: Mapping[str, str]) -> ProcessUsage:
    """Run `command` and return its resource usage. If it fails, exit with the end of its output."""
    with tempfile.TemporaryFile("w+") as output:
        start_time = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{process.args} failed:\n{output.read()[-3000:]}")
    return ProcessUsage(seconds, usage.ru_maxrss * 1024 / 1e9)
