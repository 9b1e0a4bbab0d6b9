"""Synthetic aerial street scenes in VisDrone's layout, for the demo, benchmarks and tests."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from psyolo.data.formats.visdrone import CLASS_NAMES, DIRECTORY_PREFIX
from psyolo.data.image_io import encode_jpeg
from psyolo.utils.file_io import write_atomic

WIDTH, HEIGHT = 512, 384
_ROAD_WIDTH = 76
_WINDOW_COLOR = (30, 40, 55)


class VehicleSpec(NamedTuple):
    length: int  # pixels
    width: int
    colors: tuple[tuple[int, int, int], ...]
    window_positions: tuple[float, ...]  # fractions of the length, from the front


VEHICLES = {
    "car": VehicleSpec(34, 19, ((205, 40, 40), (40, 80, 200), (230, 120, 140)), (0.27, 0.78)),
    "van": VehicleSpec(42, 22, ((240, 240, 240), (205, 210, 215)), (0.16,)),
    "truck": VehicleSpec(58, 24, ((40, 190, 190), (130, 70, 170)), (0.08, 0.26)),
    "bus": VehicleSpec(72, 24, ((245, 200, 40), (240, 150, 30)), (0.05, 0.35, 0.65)),
}


def write_synthetic_dataset(root: Path, train_count: int, val_count: int, seed: int = 0) -> None:
    """Write a dataset of `train_count` and `val_count` images into `root`.

    Each image depends only on `seed`, its split and its index.
    """
    for split_index, (name, image_count) in enumerate({"train": train_count, "val": val_count}.items()):
        directory = root / f"{DIRECTORY_PREFIX}{name}"
        for index in range(image_count):
            image, rows = generate_scene(np.random.default_rng([seed, split_index, index]))
            write_atomic(directory / "images" / f"scene_{index:04}.jpg", encode_jpeg(image), durable=False)
            write_atomic(directory / "annotations" / f"scene_{index:04}.txt", "".join(rows), durable=False)


def generate_scene(rng: np.random.Generator) -> tuple[np.ndarray, list[str]]:
    """Return an RGB uint8 image [HEIGHT, WIDTH, 3] and the rows of its VisDrone label file."""
    image = draw_background(rng)
    roads = [(False, int(rng.integers(20, 100))), (False, int(rng.integers(210, 290)))]
    roads.append((True, int(rng.integers(30, WIDTH - 110))))
    for is_vertical, road_offset in roads:
        road = _get_road_view(image, is_vertical)[road_offset : road_offset + _ROAD_WIDTH]
        road[:] = rng.integers(75, 105)
        road[_ROAD_WIDTH // 2, np.arange(road.shape[1]) % 28 < 14] = 215  # dashed center line

    rows, occupancy = [], np.zeros((HEIGHT, WIDTH), bool)
    for _ in range(rng.integers(12, 36)):
        is_vertical, road_offset = roads[rng.integers(len(roads))]
        canvas, is_occupied = _get_road_view(image, is_vertical), _get_road_view(occupancy, is_vertical)
        name, lane = str(rng.choice(list(VEHICLES), p=[0.4, 0.2, 0.2, 0.2])), rng.integers(2)
        sprite = draw_vehicle(VEHICLES[name], rng)[:, :: 1 if lane == 0 else -1]
        width, length = sprite.shape[:2]
        y = road_offset + 4 + lane * _ROAD_WIDTH // 2 + rng.integers(5)
        x = rng.integers(3, canvas.shape[1] - length - 3)
        if is_occupied[y : y + width, x : x + length].any():
            continue
        is_occupied[y - 3 : y + width + 3, x - 3 : x + length + 3] = True
        canvas[y + 2 : y + width + 2, x + 2 : x + length + 2] //= 2  # shadow
        canvas[y : y + width, x : x + length] = sprite
        box = (y, x, width, length) if is_vertical else (x, y, length, width)
        rows.append(f"{','.join(map(str, box))},1,{CLASS_NAMES.index(name) + 1},0,0\n")
    noise = rng.integers(-6, 7, (HEIGHT, WIDTH, 1), np.int16)
    return (cv2.GaussianBlur(image, (3, 3), 0.6) + noise).clip(0, 255).astype(np.uint8), rows


def _get_road_view(array: np.ndarray, is_vertical: bool) -> np.ndarray:
    """Return a view of `array` in which the road is horizontal."""
    return array.swapaxes(0, 1) if is_vertical else array


def draw_background(rng: np.random.Generator) -> np.ndarray:
    """Draw terrain, buildings and trees."""
    terrain = rng.normal((105, 125, 80), (16, 12, 10), (6, 8, 3)).clip(0, 255).astype(np.uint8)
    image: np.ndarray = cv2.resize(terrain, (WIDTH, HEIGHT), interpolation=cv2.INTER_CUBIC)
    buildings = rng.integers((0, 0, 35, 35, 0), (WIDTH, HEIGHT, 90, 70, 60), (12, 5))
    for x, y, width, height, shade in buildings.tolist():
        image[y + 5 : y + height + 5, x + 5 : x + width + 5] //= 2  # shadow
        image[y : y + height, x : x + width] = (150 + shade // 2, 95 + shade, 80 + shade)
        image[y : y + height // 2, x : x + width] -= 20  # the darker half of the roof
    for x, y, radius, green in rng.integers((0, 0, 6, 70), (WIDTH, HEIGHT, 16, 110), (40, 4)).tolist():
        cv2.circle(image, (x, y), radius, (40, green, 40), -1, cv2.LINE_AA)
    return image


def draw_vehicle(vehicle: VehicleSpec, rng: np.random.Generator) -> np.ndarray:
    """Return a sprite [width, length, 3] that faces left."""
    scale = rng.uniform(0.88, 1.12)
    sprite = np.empty((round(vehicle.width * scale), round(vehicle.length * scale), 3), np.uint8)
    sprite[:] = rng.normal(vehicle.colors[rng.integers(len(vehicle.colors))], 8).clip(0, 255)
    for position in vehicle.window_positions:
        start = round(position * sprite.shape[1])
        sprite[2:-2, start : start + 4] = _WINDOW_COLOR
    return sprite
