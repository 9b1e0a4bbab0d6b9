"""Write the format-2-*.tar.xz fixtures, each with its expected values.

This script records how they were made. It needs the source of commit f0462f7, and uses that commit's names:

    git worktree add ../released f0462f7
    PYTHONPATH=../released/src python tests/saved/save_format_2.py [FIXTURE ...]
"""

import contextlib
import platform
import shutil
import sys
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
import torch
from archive_writing import (
    create_archive,
    make_compressible,
    read_losses,
    repeat_first_values,
    replace_tensors,
)

import psyolo
from psyolo.data.scenes import write_scenes
from psyolo.inference.weights import Weights
from psyolo.training.progress import Progress

PERIOD = 13
VAL_DIRECTORY = Path("data/VisDrone2019-DET-val")
MINIMAL_OVERRIDES = {
    "train.epochs": 2,
    "train.batch_size": 2,
    "train.image_size": 96,
    "train.precision": "fp32",
    "train.device": "cpu",
}
CROP_OVERRIDES = MINIMAL_OVERRIDES | {"augment.crop": 64, "train.validate_every": 1}
# Low learning rates keep rounding differences between CPUs small. Gradients accumulate across epochs.
MUON_OVERRIDES = CROP_OVERRIDES | {
    "train.epochs": 3,
    "train.nominal_batch_size": 6,
    "train.learning_rate": 1e-4,
    "train.warmup_epochs": 0,
    "train.warmup_momentum": 0.7,  # has no effect with Muon, which this commit accepts
    "train.optimiser": "muon",
    "train.first_boxes": "small",
    "train.hold_share": 0.25,
    "train.final_rate_share": 0.5,
    "train.decay_every": "epoch",
    "train.muon_rate": 2e-4,
    "train.warmup_bias_rate": 0.05,
    "loss.score_power": 0.75,
    "loss.overlap_power": 4.0,
    "loss.min_side": 10,
}
GOLDEN_OVERRIDES = {
    "ps-yolo-n": {
        "train.image_size": 160,
        "augment.close_mosaic": 1,
        "augment.transforms": {"Blur": 0.3, "ToGray": 0.2, "CLAHE": 0.2, "MedianBlur": 0.2},
    },
    "yolo11-n-fast": {"train.image_size": 160, "augment.crop": 96, "augment.crop_balance": 0.99},
}


def write_dataset():
    write_scenes(Path("data"), train=4, val=2)
    for path in Path("data").rglob("*.jpg"):
        cv2.imwrite(path, cv2.imread(path), [cv2.IMWRITE_JPEG_QUALITY, 30])


def train_one_epoch(config, run_directory, **options):
    interruption = mock.patch.object(Progress, "finish_epoch", side_effect=KeyboardInterrupt)
    with interruption, contextlib.suppress(KeyboardInterrupt):
        psyolo.train(config, "data", run_directory, **options)


def shrink_run(run_directory):
    """Make the tensors periodic, and recalibrate BatchNorm so that the scores still depend on the image."""
    images = np.stack(
        [cv2.resize(cv2.imread(path), (96, 64)) for path in sorted(Path("data").rglob("*.jpg"))]
    )
    for path in Path(run_directory).glob("*.safetensors"):
        make_compressible(path, PERIOD)
        if path.stem != "resume":
            model = Weights.read(path).network().train()
            for module in model.modules():
                if isinstance(module, torch.nn.BatchNorm2d):
                    module.momentum = 1.0
            with torch.no_grad():
                model(torch.from_numpy(images).flip(-1).permute(0, 3, 1, 2) / 255)
            tensors = model.state_dict().items()
            replace_tensors(path, {name: repeat_first_values(tensor, PERIOD) for name, tensor in tensors})


def predict_val(weights):
    return psyolo.load(weights, device="cpu", min_score=0, precision="fp32")(VAL_DIRECTORY / "images")


def annotate_val_from_detections(weights):
    """Use every second of the best detections as ground truth, so that AP is neither 0 nor 1."""
    for result in predict_val(weights):
        rows = [
            f"{left},{top},{right - left},{bottom - top},1,{label + 1},0,0\n"
            for (left, top, right, bottom), label in zip(result.boxes.astype(int), result.labels, strict=True)
        ]
        (VAL_DIRECTORY / "annotations" / f"{result.path.stem}.txt").write_text("".join(rows[:12:2]))


def compute_expected_values(weights):
    result = predict_val(weights)[0]
    metrics = psyolo.evaluate(weights, "data", device="cpu", min_score=0, precision="fp32")
    return {
        "scores": result.scores[:20].tolist(),
        "best_box": result.boxes[0].tolist(),
        "AP": {protocol: metrics[protocol]["AP"] for protocol in ("coco", "visdrone", "paper")},
    }


def save_interrupted_run(archive, config, train):
    """Train twice: the first run provides the val annotations, which do not affect training."""
    for run_directory in ("draft", "run"):
        train(run_directory)
        shrink_run(run_directory)
        annotate_val_from_detections("draft/last.safetensors")
    archive.add_paths("run", "data")
    expected = compute_expected_values("run/last.safetensors")
    psyolo.train(config, "data", "run", resume=True)
    archive.add_expected_values(expected | {"next_losses": read_losses("run")[-1]})


def save_muon_run(archive):
    def train(run_directory):
        train_one_epoch("ps-yolo-plus-n", run_directory, overrides=MUON_OVERRIDES)
        with mock.patch.object(platform, "platform", return_value="second-machine"):
            train_one_epoch("ps-yolo-plus-n", run_directory, resume=True)

    save_interrupted_run(archive, "ps-yolo-plus-n", train)


def save_custom_run(archive):
    config = shutil.copy(Path(psyolo.__file__).parents[2] / "configs/own_parts.py", "own_parts.py")
    archive.add_paths(config)
    overrides = MINIMAL_OVERRIDES | {"train.learning_rate": 1e-4, "train.warmup_epochs": 0}
    save_interrupted_run(archive, config, lambda path: train_one_epoch(config, path, overrides=overrides))


def save_exports(archive):
    train_one_epoch("ps-yolo-plus-n", "run", overrides=CROP_OVERRIDES)
    shrink_run("run")
    annotate_val_from_detections("run/last.safetensors")
    exports = {"model.onnx": "onnx", "openvino": "openvino"}
    for path, export_format in exports.items():
        psyolo.export("run/last.safetensors", export_format, path)
    archive.add_paths(*exports, "data")
    archive.add_expected_values({path: compute_expected_values(path) for path in exports})


def save_study(archive):
    """Save a study whose first row is finished and whose second row is interrupted."""
    overrides = CROP_OVERRIDES | {"train.learning_rate": 1e-4, "train.muon_rate": 1e-4}
    rows = [psyolo.Row(f"min size {size}", "ps-yolo-plus-n", {"loss.min_side": size}) for size in (8, 10)]
    options = {"overrides": overrides, "last": True, "resamples": 100}
    psyolo.train("ps-yolo-plus-n", "data", "draft", overrides=overrides | rows[0].changes)
    shrink_run("draft")
    annotate_val_from_detections("draft/last.safetensors")

    psyolo.reproduce(psyolo.Study(rows[:1]), "data", "study", **options)
    [finished_run] = Path("study/runs").iterdir()
    shrink_run(finished_run)
    psyolo.reproduce(psyolo.Study(rows[:1]), "data", "study", **options)
    train_one_epoch("ps-yolo-plus-n", "study/runs/interrupted", overrides=overrides | rows[1].changes)
    shrink_run("study/runs/interrupted")
    for path in list(Path("study").rglob("*")):
        if path.suffix in (".html", ".png", ".jpg"):  # they do not compress
            path.unlink()
    archive.add_paths("study", "data")

    [table] = psyolo.reproduce(psyolo.Study(rows), "data", "study", **options).values()
    next_losses = read_losses("study/runs/interrupted")[-1]
    cells = {column: cell["mean"] for column, cell in table["rows"][0]["ours"].items() if column != "FPS"}
    archive.add_expected_values({"first_row": cells, "next_losses": next_losses})


def save_golden_losses(archive):
    archive.add_paths("data")
    expected = {}
    for config, recipe_overrides in GOLDEN_OVERRIDES.items():
        overrides = MINIMAL_OVERRIDES | recipe_overrides
        psyolo.train(config, "data", config, overrides=overrides)
        expected[config] = {"overrides": overrides, "losses": read_losses(config)}
    archive.add_expected_values(expected)


FIXTURES = {
    "muon": save_muon_run,
    "custom": save_custom_run,
    "exports": save_exports,
    "golden": save_golden_losses,
    "study": save_study,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or FIXTURES:
        with create_archive(f"format-2-{name}") as archive:
            write_dataset()
            FIXTURES[name](archive)
