"""Execution of a study's jobs in subprocesses, so that one failure does not affect the other jobs."""

import json
import logging
import os
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from filelock import FileLock, Timeout

from psyolo.errors import UserError
from psyolo.studies.run_index import Job
from psyolo.utils.config import config_to_dict, override
from psyolo.utils.device import get_cpu_count

logger = logging.getLogger(__name__)

FAILURE_FILE, LOG_FILE = "failure.txt", "train.log"
_JOB_LOCK_FILE = ".job.lock"  # held by the study, while its worker holds the run's own lock
_POLL_INTERVAL_SECONDS = 0.05


def check_components_importable(jobs: Sequence[Job]) -> None:
    """Raise UserError if a job uses a custom component that a subprocess cannot import."""
    for job in jobs:
        if "__main__" in job.modules or None in job.modules.values():
            raise UserError(
                f"{job.name} uses a component defined in the main script or a notebook. A study trains in "
                "subprocesses, so move the component to a module and import it."
            )


def run_jobs(jobs: Sequence[Job], data: Path, devices: Sequence[str]) -> None:
    """Train `jobs`, one at a time per entry of `devices`, and set `failure` on those that fail.

    A job that another process has locked is postponed, and skipped if that process finishes it.
    """
    pending, postponed = deque(jobs), set()
    locks = {job: FileLock(job.run_directory.path / _JOB_LOCK_FILE) for job in jobs}
    running: dict[int, tuple[Job, subprocess.Popen[bytes]]] = {}

    def start_job(job: Job, slot: int) -> None:
        title = f"Run {jobs.index(job) + 1} of {len(jobs)}: {job.name}"
        try:
            locks[job].acquire(timeout=0)  # creates the run directory
        except Timeout:
            if job not in postponed:
                logger.info(f"{title}, is being trained by another process")
            postponed.add(job)
            pending.append(job)
            return
        if job.run_directory.is_finished():
            locks[job].release()
        else:
            logger.info(f"{title}, on {devices[slot]}")
            running[slot] = job, _start_worker(job, data, devices[slot], len(devices))

    try:
        while pending or running:
            for slot in range(len(devices)):
                if slot not in running and pending:
                    start_job(pending.popleft(), slot)
                elif slot in running and running[slot][1].poll() is not None:
                    job, process = running.pop(slot)
                    _join_worker(job, process)
                    locks[job].release()
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        for _, process in running.values():
            process.communicate()  # closes the worker's stdin, which makes it exit
        for lock in locks.values():
            lock.release()


def _start_worker(job: Job, data: Path, device: str, worker_count: int) -> subprocess.Popen[bytes]:
    directory = job.run_directory.path
    (directory / FAILURE_FILE).unlink(missing_ok=True)
    job_spec = {
        "name": job.name,
        "experiment": config_to_dict(override(job.experiment, {"train.device": device})),
        "data": str(data),
        "output_directory": str(directory),
        "modules": {name: str(path) for name, path in job.modules.items()},
        "sys_path": sys.path,
        "log_level": logger.getEffectiveLevel() if worker_count == 1 else logging.INFO,
    }
    environment = os.environ | {"LOCAL_WORLD_SIZE": str(worker_count)}  # divides the loader workers
    if worker_count > 1:
        environment["OMP_NUM_THREADS"] = str(max(get_cpu_count() // worker_count, 1))
    # -P keeps files in the working directory from shadowing libraries.
    command = [sys.executable, "-P", "-m", "psyolo.studies.worker", json.dumps(job_spec)]
    with (directory / LOG_FILE).open("ab") if worker_count > 1 else nullcontext() as output:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=environment)


def _join_worker(job: Job, process: subprocess.Popen[bytes]) -> None:
    process.communicate()
    if process.returncode:
        failure_path = job.run_directory.path / FAILURE_FILE
        fallback = f"The process exited with status {process.returncode}. -9 usually means out of memory."
        job.failure = failure_path.read_text(encoding="utf-8") if failure_path.exists() else fallback
        logger.warning(f"{job.name} failed: {job.failure}")
