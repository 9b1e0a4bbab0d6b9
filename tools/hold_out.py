#!/usr/bin/env python3
"""Copy a VisDrone train split as train and val, with whole flights held out, for model selection."""

import argparse
import random
from collections import defaultdict
from pathlib import Path

from support.datasets import copy_visdrone_split

from psyolo.data.formats.discovery import open_dataset

MAX_FLIGHT_LENGTH = 12  # images; a few long flights would cover few scenes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset in VisDrone's layout")
    parser.add_argument("out", type=Path, help="the directory to create")
    parser.add_argument("--images", type=int, default=160, help="the minimum number of val images")
    args = parser.parse_args()
    if args.out.exists():
        parser.error(f"{args.out} already exists")
    dataset = open_dataset(args.data)
    if dataset.format_name != "VisDrone":
        parser.error(f"{args.data} is in the {dataset.format_name} format, but VisDrone's is required")
    paths_by_flight = defaultdict(list)
    for path in sorted(dataset.read_split("train").iterate_image_paths()):
        paths_by_flight[path.name.partition("_")[0]].append(path)
    flights = list(paths_by_flight.values())
    random.Random(0).shuffle(flights)
    splits: dict[str, list[Path]] = {"train": [], "val": []}
    for flight in flights:
        is_held_out = len(flight) <= MAX_FLIGHT_LENGTH and len(splits["val"]) < args.images
        splits["val" if is_held_out else "train"] += flight
    if len(splits["val"]) < args.images or not splits["train"]:
        parser.error(f"--images ({args.images}) exceeds the flights of up to {MAX_FLIGHT_LENGTH} images")
    for split_name, image_paths in splits.items():
        copy_visdrone_split(image_paths, split_name, args.out)
        print(f"{split_name}: {len(image_paths):,} images")


if __name__ == "__main__":
    main()
