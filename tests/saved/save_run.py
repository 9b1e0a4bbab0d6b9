"""Write format-N.tar.xz for test_saved_runs.py. Run it once for each new format version."""

import contextlib
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from archive_writing import create_archive, make_compressible, read_losses

import psyolo
from psyolo.checkpoint.migrations import FORMAT_VERSION
from psyolo.data.synthetic import write_synthetic_dataset
from psyolo.inference.config import InferenceConfig
from psyolo.training.loggers import ConsoleLogger
from psyolo.utils.config import config_to_dict

# The state then has Muon's and Adam's tensors, and gradients that accumulate across the interruption.
OVERRIDES = {
    "train.epochs": 2,
    "train.batch_size": 2,
    "train.nominal_batch_size": 6,
    "train.warmup_epochs": 0,
    "train.image_size": 96,
    "train.precision": "fp32",
    "train.device": "cpu",
    "train.optimizer": "muon",
    "train.learning_rate": 1e-4,
    "train.muon_lr": 1e-4,
    "train.box_init": "small",
    "loss.assigner_min_size": 12,
    "augment.transforms": {},
}
PERIOD = 101


def write_thermal_scenes(dataset_root):
    """Write 16-bit images, so that the weights record an intensity range."""
    write_synthetic_dataset(dataset_root, train_count=3, val_count=1)
    for path in list(dataset_root.rglob("*.jpg")):
        gray = cv2.medianBlur(cv2.imread(path, cv2.IMREAD_GRAYSCALE), 5).astype(np.uint16)
        cv2.imwrite(path.with_suffix(".png"), 7000 + gray // 32 * 128)
        path.unlink()


def save_run(archive):
    write_thermal_scenes(Path("data"))
    interruption = mock.patch.object(ConsoleLogger, "log_epoch", side_effect=KeyboardInterrupt)
    with interruption, contextlib.suppress(KeyboardInterrupt):
        psyolo.train("ps-yolo-n", "data", "run", overrides=OVERRIDES)
    for path in Path("run").glob("*.safetensors"):
        make_compressible(path, PERIOD)
    archive.add_paths("run", "data")

    options = config_to_dict(InferenceConfig(min_score=0))
    predictor = psyolo.load("run/last.safetensors", device="cpu", **options)
    [result] = predictor("data/VisDrone2019-DET-val/images")
    psyolo.train("ps-yolo-n", "data", "run", resume=True)
    expected = {"scores": result.scores[:20].tolist(), "best_box": result.boxes[0].tolist()}
    archive.add_expected_values(expected | {"next_losses": read_losses("run")[-1]})


if __name__ == "__main__":
    with create_archive(f"format-{FORMAT_VERSION}") as archive:
        save_run(archive)
