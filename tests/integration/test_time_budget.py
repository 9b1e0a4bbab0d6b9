"""`train.minutes`, with a fake clock."""

from types import SimpleNamespace

import pytest

import psyolo
from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.data.loader import HostBatchLoader
from psyolo.optim import scheduler
from psyolo.training.step import TrainStep
from tests.support.factories import MINIMAL_OVERRIDES, run_cli
from tests.support.processes import raise_on_nth_call, read_results


def test_resume_continues_with_remaining_time_budget(synthetic_dataset, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=5000, monotonic=lambda: clock.now)
    learning_rates, mosaic_flags = [], []
    step, load_batch = TrainStep.step, HostBatchLoader.load_batch

    def run_ten_second_step(self, batch, hyperparameters):
        clock.now += 10
        learning_rates.append(hyperparameters.lr)
        return step(self, batch, hyperparameters)

    def record_mosaic_flag(self, epoch, indices, mosaic):
        mosaic_flags.append(mosaic)
        return load_batch(self, epoch, indices, mosaic)

    monkeypatch.setattr(scheduler, "time", clock)
    monkeypatch.setattr(TrainStep, "step", run_ten_second_step)
    monkeypatch.setattr(HostBatchLoader, "load_batch", record_mosaic_flag)
    overrides = MINIMAL_OVERRIDES | {"train.minutes": 1.25, "train.epochs": 300, "augment.close_mosaic": 100}
    overrides |= {"train.lr_update_interval": "batch", "train.final_lr_factor": 0, "train.validate_every": 99}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_nth_call(patch, TrainStep, "step", 5, KeyboardInterrupt)
        psyolo.train("ps-yolo-n", synthetic_dataset, tmp_path, overrides=overrides)
    assert not RunDirectory(tmp_path).is_finished()

    # Only the finished epoch's 30 s count against the 75 s, not the downtime or the unfinished epoch.
    clock.now += 86_400
    learning_rates.clear()
    mosaic_flags.clear()
    resume_arguments = ["train", "ps-yolo-n", "--data", synthetic_dataset, "--out", tmp_path, "--resume"]
    run_cli(*resume_arguments)
    assert learning_rates == pytest.approx([0.01 * (1 - seconds / 75) for seconds in (30, 40, 50, 60, 70)])
    assert mosaic_flags == [True, True, False, False, False]
    is_validated = {row["epoch"]: bool(row["coco/AP"]) for row in read_results(tmp_path)}
    assert is_validated == {"1": False, "2": False, "3": True}
    assert RunDirectory(tmp_path).is_finished()

    run_cli(*resume_arguments)
    assert (len(learning_rates), len(read_results(tmp_path))) == (5, 3)
