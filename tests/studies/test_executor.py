import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psyolo
from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.studies.executor import run_jobs
from psyolo.studies.run_index import RunIndex

WORKER_SCRIPT = "import pathlib, sys, time; time.sleep(0.3); pathlib.Path(sys.argv[1]).touch()"


def test_equal_concurrent_studies_train_each_run_once(tmp_path, monkeypatch):
    started_names, barrier = [], threading.Barrier(2)

    def start_worker(job, *_):
        started_names.append(job.name)
        return subprocess.Popen([sys.executable, "-c", WORKER_SCRIPT, job.run_directory.finished_path])

    def run_study(_):
        index = RunIndex(tmp_path, {})
        jobs = [index.get_or_create_job(name, psyolo.get_config(name)) for name in ("ps-yolo-n", "yolo11-n")]
        barrier.wait(30)
        run_jobs(jobs, Path("dataset"), ["cpu"])
        return [(job.failure, job.run_directory.is_finished()) for job in jobs]

    monkeypatch.setattr("psyolo.studies.executor._start_worker", start_worker)
    monkeypatch.setattr(RunDirectory, "is_finished", lambda run: run.finished_path.exists())
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_study, range(2))) == [[(None, True)] * 2] * 2
    assert sorted(started_names) == ["ps-yolo-n, seed 0", "yolo11-n, seed 0"]
