#!/usr/bin/env python3
"""Generate 1280×720 scenes in VisDrone's layout, in which 4% of the objects span half the frame or more.

Each scene has one bus of 640 to 1,240 px, and 24 cars, vans and trucks from `--min-scale` times their usual
34 to 58 px up to that size.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from psyolo.data import synthetic
from psyolo.data.formats.visdrone import CLASS_NAMES, DIRECTORY_PREFIX
from psyolo.data.image_io import encode_jpeg
from psyolo.utils.file_io import write_atomic

WIDTH, HEIGHT, SMALL_OBJECT_COUNT = 1280, 720, 24


def generate_scene(rng: np.random.Generator, min_scale: float) -> tuple[np.ndarray, list[str]]:
    """Return an RGB image and the rows of its label file."""
    image, rows = cv2.resize(synthetic.draw_background(rng), (WIDTH, HEIGHT)), []
    is_occupied = np.zeros((HEIGHT, WIDTH), bool)
    while len(rows) <= SMALL_OBJECT_COUNT:
        name = str(rng.choice(["car", "van", "truck"])) if rows else "bus"
        sprite = synthetic.draw_vehicle(synthetic.VEHICLES[name], rng)
        scale = rng.uniform(min_scale, 1) if rows else rng.uniform(640, 1240) / sprite.shape[1]
        sprite = cv2.resize(sprite, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        sprite = sprite.swapaxes(0, 1) if rows and rng.random() < 0.5 else sprite
        height, width = sprite.shape[:2]
        left, top = rng.integers(WIDTH - width), rng.integers(HEIGHT - height)
        region = np.s_[top : top + height, left : left + width]
        if not is_occupied[region].any():
            image[region], is_occupied[region] = sprite, True
            rows.append(f"{left},{top},{width},{height},1,{CLASS_NAMES.index(name) + 1},0,0\n")
    return image, rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the directory to create")
    parser.add_argument("--min-scale", type=float, default=0.5, help="0.2 gives cars from 6 px")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} already exists")
    for split_index, (name, image_count) in enumerate({"train": 200, "val": 40}.items()):
        directory = args.out / f"{DIRECTORY_PREFIX}{name}"
        for index in range(image_count):
            image, rows = generate_scene(np.random.default_rng([split_index, index]), args.min_scale)
            write_atomic(directory / "images" / f"{index:04}.jpg", encode_jpeg(image), durable=False)
            write_atomic(directory / "annotations" / f"{index:04}.txt", "".join(rows), durable=False)


if __name__ == "__main__":
    main()
