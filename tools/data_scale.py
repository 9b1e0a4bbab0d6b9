"""Measure how loading scales with the dataset: VisDrone's train labels, at 1 and 10 copies (Linux).

    python tools/data_scale.py VISDRONE

Only the labels and their image_sizes.csv are required. The images are generated at an eighth of their size:
decoding time is linear in the image count, and at full size it would hide any superlinear cost.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

from PIL import Image

import psyolo
from psyolo.data.formats.discovery import read_split
from psyolo.data.split import Split
from psyolo.ops.boxes_numpy import xyxy_to_xywh

DOWNSCALE_FACTOR = 8
CACHE_LIMIT_GB = 0.5  # one copy fits, and ten do not
OVERRIDES = {"train.image_size": 160, "train.batch_size": 16, "train.workers": 2, "train.device": "cpu"}
MEASURED_BATCH_COUNTS = (20, 400)


class StopTraining(Exception):
    """Ends a run once its loader has been measured."""


def time_label_loading(data: Path) -> str:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    split = read_split(data, "train", require_images=False)
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    counts = f"{len(split):,} label files, {len(split.boxes):,} boxes"
    return f"{counts}: {seconds:.2f} s ({cpu_seconds:.2f} s of CPU)"


def write_copies(split: Split, split_directory: Path, copy_count: int) -> None:
    """Write `split` with downscaled boxes and blank images, repeated through hard links."""
    image_directory, label_directory = split_directory / "images", split_directory / "annotations"
    image_directory.mkdir(parents=True)
    label_directory.mkdir()
    for index, annotations in enumerate(split):
        image_path, label_path = image_directory / f"0-{index}.jpg", label_directory / f"0-{index}.txt"
        size = annotations.width // DOWNSCALE_FACTOR, annotations.height // DOWNSCALE_FACTOR
        Image.new("RGB", size, index).save(image_path)
        boxes = xyxy_to_xywh(annotations.boxes / DOWNSCALE_FACTOR).tolist()
        rows = zip(boxes, annotations.labels.tolist(), strict=True)
        label_path.write_text(
            "".join(f"{','.join(map(str, box))},1,{label + 1},0,0\n" for box, label in rows)
        )
        for copy_index in range(1, copy_count):
            for path in (image_path, label_path):
                path.with_stem(f"{copy_index}-{index}").hardlink_to(path)


def measure_worker_megabytes() -> float:
    """Return the largest private dirty memory of a worker: the pages no longer shared with its parent."""
    pids = [worker.pid for worker in multiprocessing.active_children()]
    reports = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return max(int(report.partition("Private_Dirty:")[2].split()[0]) for report in reports) * 1024 / 1e6


def measure_training_start(root: Path) -> dict[str, float]:
    """Start a real run with an empty image cache, and consume its batches instead of training on them."""
    from psyolo.data.loader import HostBatchLoader

    multiprocessing.set_start_method(None, force=True)  # the platform's default, not this process's spawn
    os.environ.update(XDG_CACHE_HOME=str(root / "cache"), PSYOLO_CACHE_GB=str(CACHE_LIMIT_GB))
    train, iterate_batches, results = psyolo.train, HostBatchLoader.iterate_batches, {}

    def consume_batches(*arguments: Any, **options: Any) -> None:
        with closing(iterate_batches(*arguments, **options)) as batches:
            next(batches)
            results["seconds to the first batch"] = time.perf_counter() - start_time
            results["seconds of CPU"] = time.process_time() - start_cpu_time
            results["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
            for batch_count in range(1, max(MEASURED_BATCH_COUNTS) + 1):
                next(batches)
                if batch_count in MEASURED_BATCH_COUNTS:
                    results[f"a worker's private MB after {batch_count} batches"] = measure_worker_megabytes()
        raise StopTraining

    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    with patch.object(HostBatchLoader, "iterate_batches", consume_batches), suppress(StopTraining):
        train("ps-yolo-n", root / "data", root / "run", overrides=OVERRIDES)
    cached_bytes = sum(path.stat().st_size for path in (root / "cache" / "psyolo" / "images").iterdir())
    return results | {f"MB in the image cache, of {CACHE_LIMIT_GB * 1000:.0f}": cached_bytes / 1e6}


def call_in_new_process[Value](function: Callable[[Path], Value], path: Path) -> Value:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, path).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--copies", type=int, nargs="+", default=[1, 10])
    args = parser.parse_args()
    train_split, val_split = (read_split(args.data, name, require_images=False) for name in ("train", "val"))
    for _ in range(3):
        print(call_in_new_process(time_label_loading, args.data), flush=True)
    for copy_count in args.copies:
        with tempfile.TemporaryDirectory() as root:
            write_copies(train_split, Path(root, "data", "VisDrone2019-DET-train"), copy_count)
            write_copies(val_split, Path(root, "data", "VisDrone2019-DET-val"), 1)
            for name, value in call_in_new_process(measure_training_start, Path(root)).items():
                print(f"  {copy_count}×  {name}: {value:.1f}", flush=True)


if __name__ == "__main__":
    main()
