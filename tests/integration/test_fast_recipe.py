"""Resuming runs of the fast recipe, which adds Muon, crops and per-batch decay to the paper's."""

import pytest

import psyolo
from psyolo.config.presets import RECIPES
from psyolo.training.step import TrainStep
from tests.support.processes import assert_same_run, raise_on_nth_call, read_results

OVERRIDES = {"train.epochs": 2, "train.image_size": 96, "train.device": "cpu", "augment.crop": 64}


def train_complete_and_interrupted_runs(config, dataset_root, directory, overrides):
    """Return the directories of a complete run, and of the same run interrupted in its second epoch."""
    complete_directory, interrupted_directory = directory / "complete", directory / "interrupted"
    psyolo.train(config, dataset_root, complete_directory, overrides=overrides)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_nth_call(patch, TrainStep, "step", 3, KeyboardInterrupt)
        psyolo.train(config, dataset_root, interrupted_directory, overrides=overrides)
    assert len(read_results(interrupted_directory)) == 1
    return complete_directory, interrupted_directory


def test_resumed_muon_run_is_bit_identical(synthetic_dataset, tmp_path):
    overrides = OVERRIDES | {"train.batch_size": 10, "train.nominal_batch_size": 10}
    overrides |= {"train.warmup_epochs": 0, "augment.crops_per_image": 2}
    expected, actual = train_complete_and_interrupted_runs(
        "ps-yolo-n-fast", synthetic_dataset, tmp_path, overrides
    )
    psyolo.train("ps-yolo-n-fast", synthetic_dataset, actual, resume=True)
    assert_same_run(actual, expected)


def test_resume_keeps_saved_settings_after_recipe_changes(synthetic_dataset, tmp_path, monkeypatch):
    expected, actual = train_complete_and_interrupted_runs(
        "ps-yolo-plus-n", synthetic_dataset, tmp_path, OVERRIDES
    )
    monkeypatch.setitem(RECIPES["fast"], "loss.class_gain", 9)
    assert psyolo.get_config("ps-yolo-plus-n").loss.class_gain == 9
    psyolo.train("ps-yolo-plus-n", synthetic_dataset, actual, resume=True)
    assert_same_run(actual, expected)
    with pytest.raises(psyolo.UserError, match="was started with"):
        psyolo.train("ps-yolo-n-fast", synthetic_dataset, actual, resume=True)
