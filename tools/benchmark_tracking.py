#!/usr/bin/env python3
"""Score tracking against Ultralytics on pans over real images (idf1), or time it on 1080p video (time)."""

import argparse
import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from support import baseline
from support.baseline_tracking import MIN_SCORE
from support.identity_metrics import compute_idf1, count_identity_matches
from support.pans import FPS, Pan, PanFrame, render_pan
from support.timing import run_process

import psyolo
from psyolo.data.formats.discovery import read_split
from psyolo.inference.frame import Frame
from psyolo.inference.video import VideoWriter
from psyolo.ops.boxes_numpy import compute_iou

CAMERA_SPEEDS = (3, 10, 25, 50)  # in pixels per frame
MIN_OBJECTS = 20


def plan_pans(args: argparse.Namespace) -> Iterator[Pan]:
    """Yield pans over random images of the split, cycling through the speeds, without and with movers."""
    split = read_split(args.data, args.split)
    indices = np.random.default_rng(0).permutation(len(split)).tolist()
    indices = [index for index in indices if len(split[index].boxes) >= MIN_OBJECTS][: args.pans]
    settings = itertools.cycle(itertools.product((False, True), CAMERA_SPEEDS))
    for index, (has_movers, speed) in zip(indices, settings, strict=False):
        path, annotations = str(split.get_image_path(index).absolute()), split[index]
        boxes, regions = annotations.boxes.tolist(), annotations.ignored_regions.tolist()
        yield Pan(path, boxes, regions, speed, has_movers, args.frames, index)


def detect_pans(args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Yield each pan with its rows (x1, y1, x2, y2, score, label) by frame."""
    predictor = psyolo.load(args.weights, min_score=MIN_SCORE)
    for pan in plan_pans(args):
        results = predictor([frame.image for frame in render_pan(pan)])
        rows = [np.column_stack([result.boxes, result.scores, result.labels]).tolist() for result in results]
        yield {"pan": pan, "detections": rows}


def track_pan(tracker: Any, frames: list[PanFrame], detection_rows: list[Any]) -> list[np.ndarray]:
    """Return psyolo's rows (x1, y1, x2, y2, ID) by frame, which its MOT file would have."""
    tracks = []
    for frame, rows in zip(frames, detection_rows, strict=True):
        values = np.array(rows, np.float32).reshape(-1, 6)
        detections = psyolo.Detections(values[:, :4], values[:, 4], values[:, 5].astype(np.int64))
        _, result = tracker.track_frame(Frame(frame.image), detections)
        tracks.append(np.column_stack([result.boxes, result.track_ids])[result.track_ids > 0])
    return tracks


def pair_with_ground_truth(
    frames: list[PanFrame], tracks: list[Any]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the true and predicted rows of each frame, without those that are mostly in an ignored region."""
    for frame, rows in zip(frames, tracks, strict=True):
        true_rows, predicted_rows = (
            values[~(compute_iou(values[:, None, :4], frame.ignored_regions[None], True) >= 0.5).any(1)]
            for values in (np.column_stack([frame.boxes, frame.ids]), np.reshape(rows, (-1, 5)))
        )
        yield true_rows, predicted_rows


def report_idf1(args: argparse.Namespace, directory: Path) -> None:
    cache_path = (args.cache or directory / "detections.json").absolute()
    if not cache_path.exists():
        cache_path.write_text(json.dumps(list(detect_pans(args))))
    entries, predictor = json.loads(cache_path.read_text()), psyolo.load(args.weights)
    baselines = {
        "Ultralytics default": (None, {}),
        "default, starting tracks at psyolo's threshold": (
            None,
            {"new_track_thresh": predictor.config.min_score},
        ),
        "Ultralytics BoT-SORT": ("botsort.yaml", {}),
    }
    baseline_tracks = [
        baseline.call_function(
            args.baseline_python,
            "baseline_tracking.track_pans",
            directory,
            cache_path=str(cache_path),
            config_name=config_name,
            overrides=overrides,
        )[0]
        for config_name, overrides in baselines.values()
    ]
    pans, counts = [Pan(*entry["pan"]) for entry in entries], []
    for pan, entry, *tracks in zip(pans, entries, *baseline_tracks, strict=True):
        frames = list(render_pan(pan))
        tracks.insert(0, track_pan(predictor.build_tracker(), frames, entry["detections"]))
        counts.append([count_identity_matches(pair_with_ground_truth(frames, rows)) for rows in tracks])
    groups = {f"camera at {speed} px/frame": [pan.speed == speed for pan in pans] for speed in CAMERA_SPEEDS}
    groups["static objects only"] = [not pan.has_movers for pan in pans]
    groups["with moving objects"] = [pan.has_movers for pan in pans]
    print(f"| Pans | psyolo | {' | '.join(baselines)} |\n|---|---|{'---|' * len(baselines)}")
    for name, mask in (groups | {"all": [True] * len(pans)}).items():
        if any(mask):
            scores = (f"{100 * compute_idf1(column):.1f}" for column in np.array(counts)[mask].swapaxes(0, 1))
            print(f"| {name} ({sum(mask)}) | {' | '.join(scores)} |")


def report_time(args: argparse.Namespace, directory: Path) -> None:
    """Time the whole `predict` process, alternately without and with --track."""
    writer = VideoWriter(video_path := directory / "pans.mp4", FPS, 1920, 1080)
    for frame in itertools.chain.from_iterable(map(render_pan, plan_pans(args))):
        writer.write(cv2.resize(frame.image, (1920, 1080)))
    writer.close()
    command = [sys.executable, "-m", "psyolo", "predict", args.weights, video_path, "--save", args.save]
    seconds = [
        run_process([*command, *flags, "--out", directory / str(index)], os.environ).seconds
        for index, flags in enumerate([[], ["--track"]] * args.rounds)
    ]
    detection_seconds, tracking_seconds = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
    print(
        f"Detection {detection_seconds:.2f} s, with --track {tracking_seconds:.2f} s: "
        f"{tracking_seconds / detection_seconds - 1:+.1%}. All runs: {np.round(seconds, 2).tolist()}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=("idf1", "time"))
    parser.add_argument("--data", type=Path, required=True, help="a dataset, such as VisDrone")
    parser.add_argument("--split", default="val", help="use train for tuning (default: val)")
    parser.add_argument("--weights", default="visdrone-quarter-n", help="weights or an export")
    parser.add_argument("--pans", type=int, default=16, help="the number of images (default: 16)")
    parser.add_argument("--frames", type=int, default=40, help="frames per pan (default: 40)")
    parser.add_argument("--cache", type=Path, help="idf1: a file of pans and detections; reused if it exists")
    parser.add_argument("--save", default="pictures", help="time: the --save value (default: pictures)")
    parser.add_argument("--rounds", type=int, default=3, help="time: runs of each command (default: 3)")
    baseline.add_python_option(parser, baseline.SPEED_VERSION)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        (report_idf1 if args.workload == "idf1" else report_time)(args, Path(directory))


if __name__ == "__main__":
    main()
