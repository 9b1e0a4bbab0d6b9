"""Resource failures and corrupt files end a run with a clear message, and lose no finished epoch."""

import errno
import multiprocessing
import os
import shutil
import sys

import cv2
import numpy as np
import pytest
import torch
from tensorboard.summary.writer.record_writer import RecordWriter

import psyolo
from psyolo.checkpoint.weights import Weights
from psyolo.data.loader import HostBatchLoader
from psyolo.models.architectures.dense import DenseDetector
from psyolo.structures import Batch
from psyolo.training.loggers import ConsoleLogger
from psyolo.training.step import TrainStep
from psyolo.training.trainer import Trainer
from tests.support.factories import MINIMAL_OVERRIDES, get_cli_error, run_cli
from tests.support.processes import (
    assert_same_run,
    count_saved_epochs,
    list_file_names,
    make_train_arguments,
    mock_validation_scores,
    patch_nth_call,
    raise_on_nth_call,
    read_results,
    snapshot_directory,
)

FULL_DISK_ERROR = OSError(errno.ENOSPC, "No space left on device")
requires_fork = pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit a patch")


@pytest.fixture(scope="module")
def interrupted_run(synthetic_dataset, tmp_path_factory):
    """The equivalent of `trained_run_directory`, interrupted after its first epoch."""
    run_directory = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_nth_call(patch, ConsoleLogger, "log_epoch", 1, KeyboardInterrupt)
        psyolo.train("ps-yolo-n", synthetic_dataset, run_directory, overrides=MINIMAL_OVERRIDES)
    return run_directory


@pytest.fixture
def run_directory(interrupted_run, tmp_path):
    return shutil.copytree(interrupted_run, tmp_path / "run")


@pytest.fixture
def resume_arguments(run_directory, synthetic_dataset):
    return [*make_train_arguments(synthetic_dataset, run_directory), "--resume"]


def truncate_file(path, length=-1000):
    path.write_bytes(path.read_bytes()[:length])


def test_resume_after_each_full_disk_error_matches_uninterrupted_run(
    trained_run_directory, run_directory, resume_arguments, monkeypatch
):
    # A resume syncs last.safetensors, best.safetensors, metrics.json, results.csv and config.json.
    # An epoch syncs resume.safetensors and the first four of those.
    for owner, name, call_number, file_name, saved_epoch_count, best_epoch in [
        (os, "fsync", 6, "resume.safetensors", 1, 1),
        (os, "fsync", 8, "best.safetensors", 2, 1),
        (RecordWriter, "write", 4, "events.out.tfevents", 3, 3),
        (os, "fsync", 6, "pictures", 3, 3),
    ]:
        with monkeypatch.context() as patch:
            raise_on_nth_call(patch, owner, name, call_number, FULL_DISK_ERROR)
            message = get_cli_error(*resume_arguments)
        assert file_name in message and "No space left" in message and "--resume" in message
        assert count_saved_epochs(run_directory) == saved_epoch_count
        assert Weights.read(run_directory / "best.safetensors").metadata.training["epoch"] == best_epoch
    run_cli(*resume_arguments)
    assert_same_run(run_directory, trained_run_directory)


@pytest.mark.parametrize("length", [0, 7, 1000, -1])
def test_resume_from_truncated_state_changes_nothing(run_directory, resume_arguments, length):
    state_path = run_directory / "resume.safetensors"
    truncate_file(state_path, length)
    snapshot, message = snapshot_directory(run_directory), get_cli_error(*resume_arguments)
    assert f"{state_path} is not a psyolo resume state file, or it is corrupt" in message
    assert f"--train.weights {run_directory / 'last.safetensors'}" in message
    assert snapshot_directory(run_directory) == snapshot


def test_resume_regenerates_files_derived_from_state(trained_run_directory, synthetic_dataset, tmp_path):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    for file_name in ("last.safetensors", "results.csv", "metrics.json"):
        truncate_file(run_directory / file_name)
    run_cli(*make_train_arguments(synthetic_dataset, run_directory), "--resume")
    assert_same_run(run_directory, trained_run_directory)


def test_resume_rejects_corrupt_best_weights_and_replaces_missing_ones(
    run_directory, resume_arguments, synthetic_dataset, monkeypatch
):
    # Epoch 2 is worse than epoch 1, and is validated again when it replaces the missing weights.
    mock_validation_scores(monkeypatch, [-1.0, 0.2, 0.1])
    raise_on_nth_call(monkeypatch, ConsoleLogger, "log_epoch", 1, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        psyolo.train("ps-yolo-n", synthetic_dataset, run_directory, resume=True)
    best_path = run_directory / "best.safetensors"
    truncate_file(best_path)
    snapshot = snapshot_directory(run_directory)
    assert "or delete it" in get_cli_error(*resume_arguments)
    assert snapshot_directory(run_directory) == snapshot

    best_path.unlink()
    assert psyolo.train("ps-yolo-n", synthetic_dataset, run_directory, resume=True)["coco"]["AP"] == 0.2
    assert (Weights.read(best_path).metadata.training["epoch"], len(read_results(run_directory))) == (2, 3)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (None, "has no config.json"),
        ('{"format_version": 2, "exp', "not valid JSON"),
        ('{"format_version": "2", "experiment": {}, "overrides": [], "data": {}}', "not the config of"),
    ],
)
def test_resume_rejects_missing_or_corrupt_config(run_directory, resume_arguments, text, expected_message):
    (run_directory / "config.json").unlink()
    if text:
        (run_directory / "config.json").write_text(text)
    assert expected_message in get_cli_error(*resume_arguments)


def test_resume_rejects_changed_settings_and_pixels(run_directory, resume_arguments, mutable_dataset):
    snapshot = snapshot_directory(run_directory)
    message = get_cli_error(*resume_arguments, "--train.seed=1", "--loss.top-k=5")
    assert "--loss.top-k 10 (now 5), --train.seed 0 (now 1)" in message
    assert "--model.scale" in get_cli_error("train", "ps-yolo-s", *resume_arguments[2:])
    image_path = next((mutable_dataset / "VisDrone2019-DET-train" / "images").iterdir())
    cv2.imwrite(image_path, 255 - cv2.imread(image_path))
    message = get_cli_error(*make_train_arguments(mutable_dataset, run_directory), "--resume")
    assert "other images or labels" in message
    assert snapshot_directory(run_directory) == snapshot


def test_killed_worker_and_concurrent_run_are_reported_and_leave_result_unchanged(
    trained_run_directory, run_directory, resume_arguments, monkeypatch
):
    def kill_worker():
        worker = multiprocessing.active_children()[0]
        worker.kill()
        worker.join()

    with monkeypatch.context() as patch:
        patch_nth_call(patch, TrainStep, "step", 1, kill_worker)
        assert "A loader worker died" in get_cli_error(*resume_arguments, "--train.workers=2")
    assert not multiprocessing.active_children()

    messages = []
    patch_nth_call(
        monkeypatch, TrainStep, "step", 1, lambda: messages.append(get_cli_error(*resume_arguments))
    )
    run_cli(*resume_arguments)
    assert messages == [f"Error: Another process is training in {run_directory}. Choose another --out."]
    assert_same_run(run_directory, trained_run_directory)


@requires_fork
def test_full_shared_memory_suggests_shm_size(resume_arguments, monkeypatch):
    error = RuntimeError("unable to write to file </torch_1_2_3>: No space left on device (28)")
    raise_on_nth_call(monkeypatch, Batch, "share_memory", 1, error)
    assert "--shm-size" in get_cli_error(*resume_arguments, "--train.workers=1")


@requires_fork
def test_workers_exit_while_traceback_is_referenced(run_directory, synthetic_dataset, monkeypatch):
    raise_on_nth_call(monkeypatch, HostBatchLoader, "load_batch", 2, ZeroDivisionError)
    with pytest.raises(ZeroDivisionError) as error_info:
        psyolo.train(
            "ps-yolo-n", synthetic_dataset, run_directory, resume=True, overrides={"train.workers": 1}
        )
    assert error_info.tb and not multiprocessing.active_children()


def raise_cuda_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize(
    "allocate_memory",
    [
        lambda: torch.empty(2**60, dtype=torch.uint8),
        lambda: np.empty(2**60, np.uint8),
        lambda: cv2.resize(np.zeros((1, 1), np.uint8), (2**30, 2**30)),
        raise_cuda_out_of_memory,
    ],
    ids=["torch", "numpy", "opencv", "cuda"],
)
def test_out_of_memory_is_reported_and_keeps_state(
    run_directory, resume_arguments, synthetic_dataset, monkeypatch, allocate_memory
):
    state = (run_directory / "resume.safetensors").read_bytes()
    patch_nth_call(monkeypatch, TrainStep, "step", 1, allocate_memory)
    message = get_cli_error(*resume_arguments)
    assert message.startswith("Error: Out of memory.") and f"is saved in {run_directory}" in message
    assert (run_directory / "resume.safetensors").read_bytes() == state

    patch_nth_call(monkeypatch, DenseDetector, "forward", 1, allocate_memory)
    message = get_cli_error("eval", run_directory / "last.safetensors", "--data", synthetic_dataset)
    assert message == "Error: Out of memory."


def test_failure_before_first_checkpoint_has_no_resume_hint(synthetic_dataset, tmp_path, monkeypatch):
    raise_on_nth_call(monkeypatch, TrainStep, "step", 1, MemoryError)
    message = get_cli_error(*make_train_arguments(synthetic_dataset, tmp_path))
    assert message.endswith("with a lower --train.batch-size.")


def test_broken_output_pipe_is_not_reported_as_worker_exit(run_directory, synthetic_dataset, monkeypatch):
    raise_on_nth_call(monkeypatch, ConsoleLogger, "log_step", 1, BrokenPipeError)
    with pytest.raises(BrokenPipeError):
        psyolo.train("ps-yolo-n", synthetic_dataset, run_directory, resume=True)


def test_concurrent_runs_without_out_get_separate_directories(synthetic_dataset, tmp_path, monkeypatch):
    def train_model():
        overrides = MINIMAL_OVERRIDES | {"train.epochs": 1}
        psyolo.train("ps-yolo-plus-n", synthetic_dataset, overrides=overrides | {"augment.crop": 64})

    monkeypatch.chdir(tmp_path)
    # At Trainer.run, the first run holds its lock but has written nothing.
    patch_nth_call(monkeypatch, Trainer, "run", 1, train_model)
    train_model()
    assert list_file_names(tmp_path / "runs") == ["ps-yolo-plus-n", "ps-yolo-plus-n-2"]
