#!/usr/bin/env python3
"""Compare the defaults of `psyolo predict` with plain settings, on images, mosaics and crops of a split."""

import argparse
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np
from tabulate import tabulate

import psyolo
from psyolo.data.formats.discovery import read_split
from psyolo.data.image_io import read_image
from psyolo.data.split import Split
from psyolo.inference.predictor import Predictor
from psyolo.ops.boxes_numpy import compute_iou

PLAIN_OPTIONS = {"min_score": 0.25, "nms_iou": 0.7, "multi_label": True, "max_detections": 500}
PLAIN_OPTIONS |= {"tile": None, "image_size": None}
IMAGE_COUNT, MATCH_IOU = 36, 0.5
DENSE_CROP_SIZE, SMALL_SIZE = 256, (480, 270)


class Sample(NamedTuple):
    image: np.ndarray
    boxes: np.ndarray
    labels: np.ndarray


def read_samples(split: Split, indices: np.ndarray) -> list[Sample]:
    samples = []
    for index in indices.tolist():
        annotations, image = split[index], read_image(split.get_image_path(index))
        samples.append(Sample(image, annotations.boxes, annotations.labels))
    return samples


def crop_sample(sample: Sample, left: int, top: int, width: int, height: int) -> Sample:
    """Return a crop with the boxes whose centers are inside it."""
    boxes = sample.boxes - [left, top] * 2
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    is_inside = ((centers >= 0) & (centers < (width, height))).all(1)
    image = sample.image[top : top + height, left : left + width]
    return Sample(image, boxes[is_inside].clip(0, [width, height] * 2), sample.labels[is_inside])


def crop_densest_region(sample: Sample) -> Sample:
    tops, lefts = (range(0, length - DENSE_CROP_SIZE, 64) for length in sample.image.shape[:2])
    crops = (crop_sample(sample, x, y, DENSE_CROP_SIZE, DENSE_CROP_SIZE) for y in tops for x in lefts)
    return max(crops, key=lambda crop: len(crop.labels))


def build_mosaic(samples: list[Sample], column_count: int) -> Sample:
    """Arrange `samples` of one size in a grid."""
    height, width = samples[0].image.shape[:2]
    rows = [samples[start : start + column_count] for start in range(0, len(samples), column_count)]
    image = np.vstack([np.hstack([sample.image for sample in row]) for row in rows])
    boxes = [
        sample.boxes + [index % column_count * width, index // column_count * height] * 2
        for index, sample in enumerate(samples)
    ]
    return Sample(image, np.concatenate(boxes), np.concatenate([sample.labels for sample in samples]))


def downscale_sample(sample: Sample) -> Sample:
    scales = np.tile(np.divide(SMALL_SIZE, sample.image.shape[1::-1]), 2)
    image = cv2.resize(sample.image, SMALL_SIZE, interpolation=cv2.INTER_AREA)
    return Sample(image, sample.boxes * scales, sample.labels)


def iterate_inputs(split: Split) -> Iterator[tuple[str, list[Sample]]]:
    """Yield the description and samples of each row. All come from images of the most common size."""
    sizes, counts = np.unique(split.image_sizes, axis=0, return_counts=True)
    width, height = sizes[counts.argmax()].tolist()
    indices = np.flatnonzero((split.image_sizes == (width, height)).all(1))
    samples = read_samples(split, indices[np.linspace(0, len(indices) - 1, IMAGE_COUNT).astype(int)])
    yield f"{IMAGE_COUNT} images of {width}×{height}", samples

    object_counts = np.diff(split.offsets[:, 0])[indices]
    crowded_samples = read_samples(split, indices[np.argsort(-object_counts, kind="stable")[:36]])
    yield (
        "a dense 1536 px mosaic of 36 crops",
        [build_mosaic([*map(crop_densest_region, crowded_samples)], 6)],
    )
    yield f"a mosaic of 16 images, {16 * width * height / 1e6:.0f} MP", [build_mosaic(samples[:32:2], 4)]
    corner, size_text = (
        ((width - SMALL_SIZE[0]) // 2, (height - SMALL_SIZE[1]) // 2),
        "{}×{}".format(*SMALL_SIZE),
    )
    yield f"the images' centers of {size_text}", [crop_sample(s, *corner, *SMALL_SIZE) for s in samples]
    yield f"the images, downscaled to {size_text}", list(map(downscale_sample, samples))


def score_predictor(predictor: Predictor, samples: list[Sample]) -> tuple[int, str]:
    """Return the number of further boxes on detected objects, of any class, and the F1 in percent."""
    true_count = duplicate_count = total_count = 0
    for sample in samples:
        [result] = predictor(np.ascontiguousarray(sample.image))
        ious = compute_iou(result.boxes[:, None].astype(float), sample.boxes.astype(float))
        is_matched, is_detected = np.zeros((2, len(sample.labels)), bool)
        for row, label in zip(np.where(ious >= MATCH_IOU, ious, 0), result.labels, strict=True):
            if (candidates := row * ~is_matched * (sample.labels == label)).any():
                is_matched[candidates.argmax()] = True
            if (candidates := row * ~is_detected).any():
                is_detected[candidates.argmax()] = True
            else:
                duplicate_count += row.any()
        true_count += is_matched.sum()
        total_count += len(result) + len(sample.labels)
    return int(duplicate_count), f"{200 * true_count / total_count:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="VisDrone")
    parser.add_argument("--split", default="test-dev", help="a split that did not select the thresholds")
    parser.add_argument("--weights", default="visdrone-quarter-n")
    args = parser.parse_args()
    predictors = [psyolo.load(args.weights, precision="fp32", **options) for options in (PLAIN_OPTIONS, {})]
    rows = []
    for name, samples in iterate_inputs(read_split(args.data, args.split)):
        columns = zip(*(score_predictor(predictor, samples) for predictor in predictors), strict=True)
        object_count = sum(len(sample.labels) for sample in samples)
        rows.append([name, f"{object_count:,}", *(", ".join(map(str, column)) for column in columns)])
    headers = "Input", "Objects", "Duplicates: plain, default", "F1: plain, default"
    print(tabulate(rows, headers, "github", disable_numparse=True))


if __name__ == "__main__":
    main()
