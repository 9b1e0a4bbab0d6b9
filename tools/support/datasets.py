"""Batches and dataset copies for the checks and benchmarks."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from psyolo.data.augmenter import Augmenter
from psyolo.data.config import AugmentConfig
from psyolo.data.formats.discovery import read_split
from psyolo.data.formats.visdrone import DIRECTORY_PREFIX
from psyolo.data.image_cache import ImageCache
from psyolo.data.loader import make_batch
from psyolo.models.architectures.dense import normalize_images
from psyolo.structures import Batch

IMAGE_SIZE = 640


def sample_mosaic_batches(data: Path, batch_count: int, batch_size: int) -> list[Batch]:
    """Return seeded batches of the train split at `data`, with the paper's augmentation at IMAGE_SIZE."""
    image_cache = ImageCache(read_split(data, "train"), IMAGE_SIZE)
    augmenter, rng = Augmenter(image_cache, AugmentConfig()), np.random.default_rng(0)
    image_count, batches = len(image_cache.split), []
    for _ in range(batch_count):
        images = np.empty((batch_size, IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        objects = [augmenter(int(rng.integers(image_count)), rng, image, mosaic=True) for image in images]
        # On this grid, the baseline's normalized coordinates round no box edge across an anchor point.
        objects = [((boxes * 8).round() / 8 + 1 / 64, labels) for boxes, labels in objects]
        batches.append(make_batch(images, objects))
    return batches


def convert_to_baseline_batch(batch: Batch) -> dict[str, Tensor]:
    """Return `batch` as Ultralytics' loss takes it, with normalized center-size boxes and no padding."""
    targets = batch.targets
    top_left, bottom_right = targets.boxes[targets.valid].chunk(2, 1)
    return {
        "img": normalize_images(batch.images).contiguous(),
        "bboxes": torch.cat([(top_left + bottom_right) / 2, bottom_right - top_left], 1) / IMAGE_SIZE,
        "cls": targets.labels[targets.valid, None].float(),
        "batch_idx": targets.image_indices[targets.valid].float(),
    }


def write_subset(data: Path, step: int, dataset_root: Path) -> Path:
    """Copy every `step`-th image of the train and val splits to `dataset_root`, and return that path."""
    for split_name in ("train", "val"):
        image_paths = list(read_split(data, split_name).iterate_image_paths())
        copy_visdrone_split(image_paths[::step], split_name, dataset_root)
    return dataset_root


def copy_visdrone_split(image_paths: list[Path], split_name: str, dataset_root: Path) -> None:
    """Copy images in VisDrone's layout, with their annotation files, as one split of `dataset_root`."""
    split_directory = dataset_root / f"{DIRECTORY_PREFIX}{split_name}"
    for image_path in image_paths:
        annotation_path = image_path.parents[1] / "annotations" / f"{image_path.stem}.txt"
        for path in filter(Path.exists, (image_path, annotation_path)):
            (split_directory / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, split_directory / path.parent.name / path.name)


def write_yolo_dataset(data: Path, dataset_root: Path, val_split_name: str = "val") -> Path:
    """Copy the train split and `val_split_name` in YOLO's layout, and return the path of data.yaml."""
    for split_name, source_name in {"train": "train", "val": val_split_name}.items():
        split = read_split(data, source_name)
        image_directory, label_directory = (dataset_root / kind / split_name for kind in ("images", "labels"))
        image_directory.mkdir(parents=True)
        label_directory.mkdir(parents=True)
        for image_path, annotations in zip(split.iterate_image_paths(), split, strict=True):
            shutil.copyfile(image_path, image_directory / image_path.name)
            normalized_boxes = (annotations.boxes / ([annotations.width, annotations.height] * 2)).clip(0, 1)
            top_left, bottom_right = np.hsplit(normalized_boxes, 2)
            rows = np.column_stack(
                [annotations.labels, (top_left + bottom_right) / 2, bottom_right - top_left]
            )
            label_path = label_directory / f"{image_path.stem}.txt"
            np.savetxt(label_path, rows[~annotations.crowd], "%d %.6f %.6f %.6f %.6f")
    description = {"path": str(dataset_root), "train": "images/train", "val": "images/val"}
    description_path = dataset_root / "data.yaml"
    description_path.write_text(json.dumps(description | {"names": split.class_names}))  # JSON is valid YAML
    return description_path
