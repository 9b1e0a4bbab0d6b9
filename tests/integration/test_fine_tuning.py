"""Fine-tuning runs, and the protection of a run's inputs and outputs."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import psyolo
from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.checkpoint.weights import Weights
from psyolo.data.formats.discovery import open_dataset
from psyolo.data.image_cache import ImageCache
from psyolo.inference.preprocessing import letterbox_images
from psyolo.models.architectures.dense import normalize_images
from psyolo.models.build import build_model
from psyolo.training.class_transfer import fit_class_outputs, load_class_outputs
from psyolo.training.initialization import load_initial_weights
from psyolo.training.loggers import ConsoleLogger
from tests.support.dataset_writers import SPLITS
from tests.support.export_writers import EXPORTS
from tests.support.factories import get_cli_error, make_annotations, make_split, run_cli
from tests.support.processes import mock_validation_scores, raise_on_nth_call

NAME, IMAGE_SIZE = "visdrone-quarter-n", 192
OVERRIDES = {"train.epochs": 2, "train.validate_every": 1, "augment.crop": 64, "augment.crops_per_image": 1}
OVERRIDES |= {"train.device": "cpu", "train.batch_size": 5}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OVERRIDES.items()]


@pytest.fixture
def weights_path(tmp_path):
    """The pretrained weights at a small image size, as the best weights of a directory."""
    weights, path = Weights.read(NAME), tmp_path / "private" / "best.safetensors"
    replace(weights, metadata=weights.metadata.model_copy(update={"image_size": IMAGE_SIZE})).save(path)
    return path


def test_run_directory_is_fine_tuned_with_its_model_and_image_size(
    weights_path, mutable_dataset, tmp_path, monkeypatch, caplog
):
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(mutable_dataset / "VisDrone2019-DET-val")
    run_cli("train", weights_path.parent, "--data", mutable_dataset, *FLAGS)
    directory = RunDirectory(tmp_path / "runs" / "private-finetune")
    for path in (directory.best_path, directory.last_path):
        metadata = Weights.read(path).metadata
        assert (metadata.model, metadata.image_size) == (Weights.read(NAME).metadata.model, IMAGE_SIZE)
        assert metadata.source_size_range is not None
        assert b"private" not in path.read_bytes() and tmp_path.name.encode() not in path.read_bytes()
    config = directory.read_config()
    assert config["generated_val"] == open_dataset(mutable_dataset).read_split("val").list_image_names()
    assert "AP" in config["initial_metrics"]["coco"]
    assert caplog.text.index("Initial weights") < caplog.text.index("Epoch 1/2")
    assert "initialized small" not in caplog.text and "byte copies" not in caplog.text


def test_run_on_dataset_without_splits_is_scored_on_its_held_out_images(weights_path, tmp_path):
    EXPORTS["cvat"][0](data := tmp_path / "data", SPLITS["train"] + SPLITS["val"])
    run_cli("train", weights_path, "--data", data, "--out", run_path := tmp_path / "run", *FLAGS)
    psyolo.evaluate(run_path, data, save_visdrone=tmp_path / "results")
    val_names = RunDirectory(run_path).read_config()["generated_val"]
    assert {path.stem for path in (tmp_path / "results").glob("*.txt")} == {Path(n).stem for n in val_names}


@pytest.mark.parametrize("is_preset", [False, True])
def test_resume_without_initial_file_keeps_initial_weights_as_best(
    is_preset, weights_path, synthetic_dataset, tmp_path, monkeypatch
):
    config = "ps-yolo-plus-n" if is_preset else weights_path
    overrides = OVERRIDES | ({"train.weights": weights_path} if is_preset else {})
    mock_validation_scores(monkeypatch, [0.3, 0.1, 0.2] * 2)
    psyolo.train(config, synthetic_dataset, tmp_path / "expected", overrides=overrides)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        raise_on_nth_call(patch, ConsoleLogger, "log_epoch", 1, KeyboardInterrupt)
        psyolo.train(config, synthetic_dataset, tmp_path / "run", overrides=overrides)
    weights_path.unlink()
    assert psyolo.train(config, synthetic_dataset, tmp_path / "run", resume=True)["coco"]["AP"] == 0.3

    best, last = (Weights.read(tmp_path / "run" / f"{name}.safetensors") for name in ("best", "last"))
    assert (best.metadata.training["epoch"], last.metadata.training["epoch"]) == (0, 2)
    torch.testing.assert_close(best.tensors, Weights.read(NAME).tensors, rtol=0, atol=0)
    expected = Weights.read(tmp_path / "expected" / "last.safetensors")
    torch.testing.assert_close(last.tensors, expected.tensors, rtol=0, atol=0)


def test_new_classes_reproduce_old_outputs_that_match_their_boxes(synthetic_dataset):
    """The labels are the old model's own best boxes of three classes, two of which are merged."""
    weights, source_split = Weights.read(NAME), open_dataset(synthetic_dataset).read_split("train")
    source_images = ImageCache(source_split, int(source_split.image_sizes.max()))
    batch = letterbox_images([source_images[i] for i in range(len(source_split))])
    inputs = normalize_images(torch.as_tensor(batch))
    old_model = weights.build_model().eval().requires_grad_(False)
    boxes, scores = old_model.decode_predictions(old_model(inputs))
    top_scores, old_labels = scores.max(2)
    is_confident = top_scores > 0.1
    first, second, third = (
        old_labels[is_confident].bincount(minlength=10).argsort(descending=True)[:3].tolist()
    )
    labels = torch.full((10,), -1).index_put(
        (torch.tensor([first, second, third]),), torch.tensor([0, 0, 1])
    )[old_labels]
    is_labeled = is_confident & (labels >= 0)
    size = source_split.image_sizes[0]
    padding = np.tile((inputs.shape[:1:-1] - size) // 2, 2)
    annotations = [
        make_annotations(boxes[i, mask].numpy() - padding, labels[i, mask].numpy(), size=size.tolist())
        for i, mask in enumerate(is_labeled)
    ]
    class_names = ["merged", "renamed", "absent"]
    split = make_split(list(source_split.iterate_image_paths()), annotations, class_names)

    model = build_model(weights.metadata.model, len(class_names)).eval().requires_grad_(False)
    load_initial_weights(Path(NAME), model, weights.metadata.model, class_names)
    outputs = fit_class_outputs(weights, ImageCache(split, source_images.image_size), torch.device("cpu"))
    load_class_outputs(outputs, model)
    assert outputs.keys() == {0, 1}
    new_scores = model.decode_predictions(model(inputs)).scores
    for old_label, label in ((first, 0), (second, 0), (third, 1)):
        mask = is_confident & (old_labels == old_label)
        assert (new_scores[mask][:, label] / top_scores[mask]).median() > 0.7
    assert new_scores[top_scores < 0.001][:, :2].max() < 0.05


def test_weights_as_model_reject_second_weights_and_missing_file(synthetic_dataset, tmp_path):
    arguments = ["--data", synthetic_dataset, "--out", tmp_path / "run"]
    assert "Remove --train.weights" in get_cli_error("train", NAME, *arguments, "--train.weights", NAME)
    assert "no weights file" in get_cli_error("train", tmp_path / "missing.safetensors", *arguments)
    assert f"Did you mean {NAME}?" in get_cli_error("train", "visdrone-quater-n", *arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("is_dataset_directory", [False, True])
def test_sample_images_never_replace_existing_images(is_dataset_directory, mutable_dataset, tmp_path):
    image_directory, sample_directory = (
        mutable_dataset / "VisDrone2019-DET-val" / "images",
        tmp_path / "pictures",
    )
    shutil.copytree(image_directory, sample_directory)
    if is_dataset_directory:
        shutil.rmtree(image_directory)
        image_directory.symlink_to(sample_directory)
    expected = {path: path.read_bytes() for path in sample_directory.iterdir()}
    assert str(sample_directory) in get_cli_error("train", NAME, "--data", mutable_dataset, "--out", tmp_path)
    assert {path: path.read_bytes() for path in sample_directory.iterdir()} == expected


def test_locked_results_file_does_not_end_run_and_copied_images_are_counted(
    weights_path, mutable_dataset, tmp_path, monkeypatch, caplog
):
    train_paths, val_paths = (
        sorted((mutable_dataset / f"VisDrone2019-DET-{name}" / "images").iterdir())
        for name in ("train", "val")
    )
    for val_path in val_paths[:2]:
        shutil.copy(train_paths[5], val_path)
    directory, replace_file = RunDirectory(tmp_path / "run"), Path.replace

    def replace_unless_locked(path, target):
        if target.name == "results.csv" and target.exists():
            raise PermissionError(13, "Access is denied")  # as on Windows, while another program has it open
        return replace_file(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_unless_locked)
        psyolo.train(weights_path, mutable_dataset, directory.path, overrides=OVERRIDES)
    assert directory.is_finished() and len(directory.read_results()) == 1
    assert "byte copies of train images, and inflate the scores: 2" in caplog.messages[2]
    metrics = psyolo.train(weights_path, mutable_dataset, directory.path, resume=True)
    assert len(directory.read_results()) == 2 and metrics == json.loads(directory.metrics_path.read_text())
