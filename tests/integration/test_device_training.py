"""Whole runs with the device loader, on CPU tensors."""

import pytest

import psyolo
from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.training.loggers import ConsoleLogger
from tests.support.factories import MINIMAL_OVERRIDES
from tests.support.processes import assert_same_run, raise_on_nth_call

OVERRIDES = MINIMAL_OVERRIDES | {"train.epochs": 2, "train.loader": "device", "augment.crops_per_image": 1}


def test_device_run_resumes_bit_for_bit_and_follows_host_run(synthetic_dataset, tmp_path, monkeypatch):
    def train(name, **options):
        psyolo.train("ps-yolo-plus-n", synthetic_dataset, tmp_path / name, **options)
        return [row["loss/class"] for row in RunDirectory(tmp_path / name).read_results()]

    losses = train("whole", overrides=OVERRIDES)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_nth_call(patch, ConsoleLogger, "log_epoch", 1, KeyboardInterrupt)
        train("resumed", overrides=OVERRIDES)
    train("resumed", resume=True)
    assert_same_run(tmp_path / "resumed", tmp_path / "whole")
    assert losses == pytest.approx(train("host", overrides=OVERRIDES | {"train.loader": "host"}), rel=0.05)


def test_resume_reuses_recorded_auto_batch_size(synthetic_dataset, tmp_path, monkeypatch):
    experiment = psyolo.override(
        psyolo.get_config("ps-yolo-plus-n"), {"train.epochs": 2, "train.image_size": 64}
    )
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("psyolo.config.auto_settings._BASE_BATCH_SIZE", 20)  # as on another device
        raise_on_nth_call(patch, ConsoleLogger, "log_epoch", 1, KeyboardInterrupt)
        psyolo.train(experiment, synthetic_dataset, tmp_path)
    psyolo.train(experiment, synthetic_dataset, tmp_path, resume=True)
    run = RunDirectory(tmp_path)
    assert (run.read_experiment().train.batch_size, len(run.read_results())) == (20, 2)
