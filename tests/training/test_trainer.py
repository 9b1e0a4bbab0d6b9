"""The epoch loop, with a stub in place of the training step."""

import logging
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from psyolo.config.experiment import TrainConfig
from psyolo.errors import UserError
from psyolo.optim.scheduler import Scheduler
from psyolo.training.loggers import ConsoleLogger, TensorBoardLogger
from psyolo.training.trainer import Trainer
from psyolo.utils.distributed import SINGLE_PROCESS


def make_trainer(ap_values, run_path=Path("run"), **settings):
    """Return a Trainer of two batches per epoch. Batch n has loss n, and validations yield `ap_values`."""
    model, ap_values = torch.nn.Linear(1, 1), iter(ap_values)
    train_step = Mock(
        model=model, ema=Mock(model=model), device=torch.device("cpu"), distributed=SINGLE_PROCESS
    )
    train_step.step = lambda batch, _: {"l1": torch.tensor(float(batch)), "giou": torch.tensor(0.5)}
    train_step.get_state_tensors = model.state_dict
    batch_loader = SimpleNamespace(augmenter=range(8), iterate_batches=lambda *_: (n for n in range(999)))
    checkpointer = Mock(directory=Mock(path=run_path), restore_state=lambda tensors: None)
    scheduler = Scheduler(TrainConfig(batch_size=4, **settings), batches_per_epoch=2)

    def validate_model(model):
        return lambda: {"coco": {"AP": next(ap_values), "AP50": 0.5}}

    return Trainer(train_step, batch_loader, scheduler, validate_model, checkpointer, [])


def test_criterion_loss_names_reach_rows_console_and_tensorboard(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    trainer = make_trainer([0.1, 0.2], tmp_path, epochs=2)
    resolved = {"device": "CPU", "ranks": 1, "precision": "float32", "box_init": "paper"}
    trainer.metric_loggers = [TensorBoardLogger(), ConsoleLogger(trainer.scheduler, resolved)]
    rows = trainer.run().rows
    assert [(row["loss/l1"], row["loss/giou"]) for row in rows] == [(0.5, 0.5), (2.5, 0.5)]
    assert "Epoch 2/2  l1 2.500  giou 0.500  coco AP 20.0 AP50 50.0" in caplog.text
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss/l1")
    assert [(event.step, event.value) for event in events] == [(1, 0.5), (2, 2.5)]


@pytest.mark.parametrize(
    ("ap_values", "settings", "epoch_count", "best_epoch"),
    [
        ([0.1, 0.3, 0.2, 0.25], {"patience": 2}, 4, 2),
        ([0.3, 0.3, 0.3, 0.2], {"patience": 1}, 4, 3),  # a tie is a new best
        ([0.1, 0.2, 0.1], {"patience": 1, "validate_every": 2}, 6, 4),  # epochs 3 and 5 are not validated
        ([0.3] + [0.1] * 8, {"patience": None}, 9, 1),
    ],
)
@pytest.mark.parametrize("in_background", [False, True])
def test_early_stopping_counts_from_best_validated_epoch(
    ap_values, settings, epoch_count, best_epoch, in_background
):
    trainer = make_trainer(ap_values, epochs=9, **settings)
    trainer.commit_in_background = in_background
    history = trainer.run()
    assert (len(history.rows), history.best_epoch) == (epoch_count, best_epoch)
    assert history.best_metrics["coco"]["AP"] == max(ap_values)


@pytest.mark.parametrize("in_background", [False, True])
@pytest.mark.parametrize(("ap_values", "best_epoch"), [([0.3, 0.1, 0.2], 0), ([0.3, 0.4, 0.2], 1)])
def test_initial_weights_compete_for_best_epoch(ap_values, best_epoch, in_background):
    trainer = make_trainer(ap_values, epochs=2, weights="initial")
    trainer.commit_in_background = in_background
    history = trainer.run()
    assert (history.best_epoch, history.best_metrics["coco"]["AP"]) == (best_epoch, max(ap_values))
    assert [row["coco/AP"] for row in history.rows] == ap_values[1:]


def test_last_epoch_is_validated_regardless_of_interval():
    history = make_trainer([0.1, 0.2], epochs=3, validate_every=2).run()
    assert [row["coco/AP"] for row in history.rows] == [None, 0.1, 0.2]


def test_background_commit_overlaps_next_epoch_and_saves_state_of_its_own():
    trainer, is_second_epoch_running, saved_biases = make_trainer([0.1, 0.2], epochs=2), threading.Event(), []
    trainer.commit_in_background = True

    def step(batch, _):
        trainer.train_step.model.bias.data.fill_(batch)
        if batch == 2:
            is_second_epoch_running.set()
        return {"l1": torch.tensor(0.0)}

    def save_state(state):
        assert is_second_epoch_running.wait(60)
        saved_biases.append((len(state.history.rows), state.tensors["bias"].item()))

    trainer.train_step.step, trainer.checkpointer.save_state = step, save_state
    trainer.run()
    assert saved_biases == [(1, 1), (2, 3)]


@pytest.mark.parametrize("in_background", [False, True])
def test_failed_checkpoint_closes_loggers_without_logging_epoch(in_background):
    trainer, logger = make_trainer([0.1], epochs=1), Mock()
    trainer.metric_loggers, trainer.commit_in_background = [logger], in_background
    trainer.checkpointer.save_state.side_effect = UserError("Cannot write")
    with pytest.raises(UserError, match="Cannot write"):
        trainer.run()
    assert [call[0] for call in logger.method_calls] == ["start_run", "log_step", "log_step", "close"]


def test_non_finite_weights_with_finite_loss_are_not_saved():
    trainer = make_trainer([0.1], epochs=1)
    trainer.train_step.model.bias.data.fill_(torch.nan)
    with pytest.raises(UserError, match="Training diverged in epoch 1"):
        trainer.run()
    trainer.checkpointer.save_state.assert_not_called()
