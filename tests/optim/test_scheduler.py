from dataclasses import astuple, replace
from types import SimpleNamespace

import pytest

from psyolo import get_config
from psyolo.config.experiment import TrainConfig
from psyolo.optim.scheduler import Scheduler, StepHyperparameters


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (0, (0, 0.1, 0.8, 1)),
        (300, (0.009967 / 2, (0.1 + 0.009967) / 2, 0.8685, 2)),
        (600, (0.009901, 0.009901, 0.937, 4)),
        (200 * 300 - 1, (0.000133, 0.000133, 0.937, 4)),
    ],
)
def test_paper_schedule_equals_precomputed_values(step, expected):
    scheduler = Scheduler(TrainConfig(batch_size=16), batches_per_epoch=200)
    assert astuple(scheduler.compute_hyperparameters(step)) == pytest.approx(expected)


def test_warmup_of_short_epochs_lasts_min_batches():
    assert Scheduler(TrainConfig(), 5).compute_hyperparameters(50).momentum == pytest.approx(0.8685)


@pytest.mark.parametrize(("batch_count", "warmup_batch_count"), [(20, 2), (300, 30), (600, 60), (2000, 60)])
def test_fast_warmup_ends_within_tenth_of_run(batch_count, warmup_batch_count):
    config = replace(get_config("ps-yolo-n-fast").train, epochs=2, batch_size=24, nominal_batch_size=24)
    scheduler = Scheduler(config, batch_count // 2)
    lrs = [scheduler.compute_hyperparameters(step).lr for step in range(batch_count)]
    assert lrs[warmup_batch_count - 1] < lrs[warmup_batch_count] == pytest.approx(config.learning_rate)


def test_paper_warmup_is_not_shortened_for_short_run():
    assert Scheduler(TrainConfig(epochs=1), 20).compute_hyperparameters(10).lr == pytest.approx(0.001)


def test_zero_warmup_epochs_disables_warmup():
    hyperparameters = Scheduler(TrainConfig(warmup_epochs=0), 5).compute_hyperparameters(0)
    assert hyperparameters == StepHyperparameters(lr=0.01, bias_lr=0.01, momentum=0.937, accumulation_steps=2)


@pytest.mark.parametrize(
    ("elapsed_seconds", "step", "expected_lr"),
    [
        (3, 500, 0.005),  # halfway through the warmup, which is 1% of the run
        (6, 25, 0.0025),  # a slow machine still warms up for 100 batches
        (120, 500, 0.01),
        (360, 500, 0.005),
        (360, 10**6, 0.005),
        (600, 500, 0),
        (900, 500, 0),
    ],
)
def test_time_budget_schedule_follows_elapsed_time(monkeypatch, elapsed_seconds, step, expected_lr):
    clock = SimpleNamespace(now=5000, monotonic=lambda: clock.now)
    monkeypatch.setattr("psyolo.optim.scheduler.time", clock)
    config = TrainConfig(minutes=10, lr_hold_fraction=0.2, final_lr_factor=0, lr_update_interval="batch")
    scheduler = Scheduler(config, batches_per_epoch=50)
    clock.now += elapsed_seconds
    scheduler.update_clock()
    assert scheduler.compute_hyperparameters(step).lr == pytest.approx(expected_lr)
    assert scheduler.is_finished(step) == (elapsed_seconds >= 600)
