"""Measure the time and peak memory of `psyolo predict --save geojson` on GeoTIFFs of up to one gigapixel.

Each raster is a JPEG-compressed mosaic of the images in a directory, at their own resolution.

    python tools/benchmark_geotiff.py VisDrone2019-DET-val/images
"""

import argparse
import itertools
import json
import math
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from support.timing import run_process

from psyolo.data.image_io import read_image
from psyolo.inference.sources import find_files

CELL_WIDTH, CELL_HEIGHT = 1280, 768  # multiples of the block size, so that each block is encoded once
IMAGE_COUNT = 64  # as many as the smallest default raster holds, so that all have similar object densities


def write_mosaic(path: Path, side_length: int, images: list[np.ndarray], is_striped: bool) -> None:
    """Write a square GeoTIFF in UTM coordinates, one row of `images` at a time."""
    layout = {"blockysize": 16} if is_striped else {"tiled": True, "blockxsize": 256, "blockysize": 256}
    profile = {"width": side_length, "height": side_length, "count": 3, "dtype": "uint8"} | layout
    profile |= {"crs": "EPSG:32633", "transform": rasterio.Affine(0.05, 0, 500_000, 0, -0.05, 5_000_000)}
    cells = itertools.cycle(images)
    with (
        rasterio.Env(GDAL_CACHEMAX=64_000_000),  # a child process inherits this one's peak memory
        rasterio.open(path, "w", "GTiff", compress="jpeg", photometric="ycbcr", **profile) as dataset,
    ):
        for top in range(0, side_length, CELL_HEIGHT):
            row = np.concatenate(list(itertools.islice(cells, math.ceil(side_length / CELL_WIDTH))), 2)
            row = row[:, : side_length - top, :side_length]
            dataset.write(row, window=((top, top + row.shape[1]), (0, side_length)))


def read_cell(path: Path) -> np.ndarray:
    """Return the image at `path` as [3, CELL_HEIGHT, CELL_WIDTH], cropped or padded by reflection."""
    image = read_image(path)[:CELL_HEIGHT, :CELL_WIDTH].transpose(2, 0, 1)
    padding = (0, 0), (0, CELL_HEIGHT - image.shape[1]), (0, CELL_WIDTH - image.shape[2])
    return np.ascontiguousarray(np.pad(image, padding, "reflect"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", help="a directory of aerial images")
    parser.add_argument("--weights", default="visdrone-quarter-n")
    parser.add_argument("--gigapixels", type=float, nargs="+", default=[1 / 16, 1 / 4, 1])
    parser.add_argument("--striped", action="store_true", help="store strips instead of tiles")
    arguments = parser.parse_args()
    images = [read_cell(path) for path in find_files(arguments.images)[:IMAGE_COUNT]]
    print("| Gigapixels | File (MB) | Objects | Seconds | Seconds per gigapixel | Peak memory (GB) |")
    print("|---|---|---|---|---|---|")
    for gigapixels in arguments.gigapixels:
        with tempfile.TemporaryDirectory() as directory:
            path, output_directory = Path(directory, "mosaic.tif"), Path(directory, "out")
            write_mosaic(path, math.ceil(math.sqrt(gigapixels * 1e9)), images, arguments.striped)
            command = [sys.executable, "-m", "psyolo", "predict", arguments.weights, path]
            usage = run_process(
                [*command, "--out", output_directory, "--save", "geojson", "pictures"], os.environ
            )
            object_count = len(json.loads((output_directory / "detections.geojson").read_text())["features"])
            print(
                f"| {gigapixels:g} | {path.stat().st_size / 1e6:.0f} | {object_count:,} | "
                f"{usage.seconds:.1f} | {usage.seconds / gigapixels:.0f} | {usage.peak_gigabytes:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
