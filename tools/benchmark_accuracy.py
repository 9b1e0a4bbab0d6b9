#!/usr/bin/env python3
"""Train psyolo and Ultralytics from scratch on a time budget, and plot their last weights' AP against time.

A RUN is MODEL@MINUTES, where a MODEL that ends in .yaml is Ultralytics'. Run it on an idle machine.
Ultralytics lowers its learning rate once per epoch, so give it time for several epochs.
The results of finished runs are saved in --out and reused.
"""

import argparse
import logging
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from support import baseline
from support.datasets import write_yolo_dataset

import psyolo
from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.data.formats.discovery import read_split
from psyolo.utils.device import get_device_name, resolve_device
from psyolo.utils.file_io import read_json, write_json

# Ultralytics' defaults suit long runs: 3 warmup epochs, 10 without mosaic, and an update every 64 images.
BASELINE_SHORT_RUN_SETTINGS = {"warmup_epochs": 0.5, "close_mosaic": 1, "momentum": 0.9, "warmup_bias_lr": 0}
# By default it selects MuSGD for a timed run and AdamW for few epochs, with about these learning rates.
BASELINE_LEARNING_RATES = {"AdamW": 0.001, "MuSGD": 0.01}

RunResult = dict[str, Any]


def train_psyolo(args: argparse.Namespace, run_name: str, model: str, minutes: float) -> RunResult:
    run_directory = RunDirectory(args.out / run_name)
    # Neither side spends its budget on validation.
    overrides = {"train.minutes": minutes, "train.device": args.device, "train.validate_every": 10**6}
    psyolo.train(model, args.data, run_directory.path, resume=True, overrides=overrides)
    metrics = psyolo.evaluate(run_directory.last_path, args.data, split=args.split, device=args.device)
    return {"epochs": len(run_directory.read_results()), "coco": metrics["coco"]}


def train_baseline(args: argparse.Namespace, run_name: str, model: str, minutes: float) -> RunResult:
    """Return the result of the better head, if the model has both an NMS and an NMS-free one."""
    with tempfile.TemporaryDirectory() as directory:
        settings = BASELINE_SHORT_RUN_SETTINGS | baseline.TRAIN_SETTINGS["best"]
        settings |= {
            "data": str(write_yolo_dataset(args.data, Path(directory, "dataset"), args.split)),
            "device": args.device,
            "optimizer": args.peer_optimizer,
            "lr0": BASELINE_LEARNING_RATES[args.peer_optimizer],
            "batch": args.peer_batch_size,
            "nbs": args.peer_batch_size,
            "time": minutes / 60,
            "project": str((args.out / run_name).absolute()),
        }
        function_name = "baseline_benchmarks.train_and_detect"
        result, _ = baseline.call_function(
            args.baseline_python, function_name, Path(directory), model=model, settings=settings
        )
    metrics_by_head = {
        head: evaluate_baseline(args, Path(detections_path), args.out / run_name / f"{head}.json")
        for head, detections_path in result["detections"].items()
    }
    best_head = max(metrics_by_head, key=lambda head: metrics_by_head[head]["AP"])
    return {"epochs": math.ceil(result["epochs"]), "head": best_head, "coco": metrics_by_head[best_head]}


def evaluate_baseline(args: argparse.Namespace, detections_path: Path, output_path: Path) -> dict[str, Any]:
    """Save Ultralytics' detections with the dataset's category IDs, and return their COCO metrics."""
    category_ids = dict(enumerate(read_split(args.data, args.split).list_category_ids(), 1))
    entries = read_json(detections_path)
    write_json(
        output_path, [entry | {"category_id": category_ids[entry["category_id"]]} for entry in entries]
    )
    return dict(psyolo.evaluate(data=args.data, detections=output_path, split=args.split)["coco"])


def parse_run_name(run_name: str) -> tuple[str, float]:
    model, minutes = run_name.split("@")
    return model, float(minutes)


def plot_results(results: dict[str, RunResult], path: Path) -> None:
    """Plot one point per run. Each is a complete schedule, not a snapshot of a longer run."""
    points_by_label: dict[str, list[tuple[float, float]]] = {}
    for run_name, result in results.items():
        model, minutes = parse_run_name(run_name)
        label = f"Ultralytics {Path(model).stem}" if model.endswith(".yaml") else model
        points_by_label.setdefault(label, []).append((minutes, 100 * result["coco"]["AP"]))
    figure = Figure((6.4, 3.6), dpi=110, layout="constrained")
    axes = figure.add_subplot(xlabel="minutes of training", ylabel="coco AP")
    for label, points in points_by_label.items():
        axes.plot(*zip(*sorted(points), strict=True), marker="o", label=label)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run_names", nargs="+", metavar="RUN")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="val", help="the split to evaluate on")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default="runs/accuracy")
    baseline.add_python_option(parser, baseline.SPEED_VERSION)
    parser.add_argument("--peer-optimizer", choices=BASELINE_LEARNING_RATES, default="AdamW")
    parser.add_argument("--peer-batch-size", type=int, default=4)
    args = parser.parse_args()
    try:
        runs = {run_name: parse_run_name(run_name) for run_name in args.run_names}
    except ValueError:
        parser.error("each RUN must have the form MODEL@MINUTES")
    logging.basicConfig(format="%(message)s")
    logging.getLogger("psyolo").setLevel(logging.INFO)

    fingerprints = [read_split(args.data, name).compute_fingerprint() for name in ("train", args.split)]
    results = {}
    for run_name, (model, minutes) in runs.items():
        result_path, is_baseline = args.out / f"{run_name}.json", model.endswith(".yaml")
        baseline_settings = [args.peer_optimizer, args.peer_batch_size] if is_baseline else None
        conditions = {"data": fingerprints, "peer": baseline_settings}
        if not result_path.exists():
            result = (train_baseline if is_baseline else train_psyolo)(args, run_name, model, minutes)
            device_name = get_device_name(resolve_device(args.device))
            write_json(result_path, result | conditions | {"device": device_name})
        results[run_name] = read_json(result_path)
        if any(results[run_name].get(key) != value for key, value in conditions.items()):
            sys.exit(f"{result_path} is from other data or other baseline settings. Choose another --out.")
    print("| Run | Device | Epochs started | AP | AP50 |\n|---|---|---|---|---|")
    for run_name, result in results.items():
        cells = " | ".join(f"{100 * result['coco'][name]:.1f}" for name in ("AP", "AP50"))
        print(f"| {run_name} | {result['device']} | {result['epochs']} | {cells} |")
    plot_results(results, args.out / "accuracy.png")


if __name__ == "__main__":
    main()
