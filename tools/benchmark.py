#!/usr/bin/env python3
"""Time psyolo and its baselines on the same data and cores. Run it on an idle Linux machine.

`step` needs no other library: it times variants of the training step against the eager float32 one.
`families` times the training step of each YOLO family against Ultralytics' step of the same network.
"""

import argparse
import json
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import cv2
import torch
from support.baseline import TRAIN_SETTINGS, call_function
from support.benchmarking import PSYOLO_COMMAND, Benchmark, Measurement, add_common_options, run_benchmark
from support.datasets import IMAGE_SIZE, convert_to_baseline_batch, sample_mosaic_batches
from support.timing import measure_median_seconds, run_process

import psyolo
from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.data.augmenter import Augmenter
from psyolo.data.detection_files import list_coco_rows, read_detections
from psyolo.data.formats.discovery import read_split
from psyolo.data.formats.visdrone import CLASS_NAMES
from psyolo.data.image_cache import ImageCache
from psyolo.data.loader import HostBatchLoader
from psyolo.data.split import Split
from psyolo.evaluation.evaluator import compute_metrics
from psyolo.losses.build import build_criterion
from psyolo.models.architectures.dense import normalize_images
from psyolo.models.build import build_model
from psyolo.ops.boxes_numpy import xyxy_to_xywh
from psyolo.optim.scheduler import StepHyperparameters
from psyolo.structures import Batch, Detections
from psyolo.training.step import TrainStep
from psyolo.utils.device import configure_training_device, resolve_device, synchronize_device

REQUIRED_OPTIONS = {
    "train": ["data"],
    "step": ["data"],
    "families": ["data"],
    "loader": ["data"],
    "loss": ["data"],
    "coco": ["labels", "detections"],
    "eval": ["data", "weights"],
    "help": [],
}
CUDA_GRAPH_MODES = ("cuda-graphs", "inductor-cuda-graphs")
COMPILE_MODES = ("off", "on", *CUDA_GRAPH_MODES)
COCO_EVALUATORS = ("faster_coco_eval", "hotcoco")
STEP_HYPERPARAMETERS = StepHyperparameters(lr=1e-4, bias_lr=1e-4, momentum=0.9, accumulation_steps=2)
BASELINE_MODEL_NAMES = {  # config -> Ultralytics' name of the same network
    "yolov5-s": "yolov5su.yaml",
    "yolov8-n-original": "yolov8n.yaml",
    "yolov8-s-original": "yolov8s.yaml",
    "yolov10-s": "yolov10s.yaml",
    "yolov12-n": "yolo12n.yaml",
    "yolo26-n": "yolo26n.yaml",
    "yolo26-s": "yolo26s.yaml",
}
YOLO11_N = psyolo.get_config("yolo11-n")


class TrainingBenchmark(Benchmark):
    def measure_train(self) -> Iterator[Measurement]:
        args, image_count = self.args, len(read_split(self.args.data, "train"))
        for scale in args.scales:
            self._clear_image_cache()
            name, run_path = f"yolo11-{scale}", self.temporary_directory / f"psyolo-{scale}"
            shutil.rmtree(run_path, ignore_errors=True)
            command = [*PSYOLO_COMMAND, "train", name, "--data", args.data, "--out", run_path]
            command += ["--train.epochs", args.epochs, "--train.batch-size", args.batch_size]
            command += ["--train.device", args.device, "--train.compile", args.compile]
            usage = run_process([*command, "--augment.close-mosaic", 0], self.environment)
            last_epoch = RunDirectory(run_path).read_results()[-1]
            for label in args.baseline_settings:
                settings = {"data": self.baseline_data, "project": str(self.temporary_directory)}
                settings |= {"epochs": args.epochs, "batch": args.batch_size, "device": args.device}
                baseline_seconds, baseline_usage = self.call_baseline(
                    "baseline_benchmarks.time_training",
                    model=f"yolo11{scale}.yaml",
                    settings=settings | TRAIN_SETTINGS[label],
                )
                throughputs = last_epoch["images_per_second"], image_count / baseline_seconds["training"]
                for workload, *values in [
                    ("last epoch, training alone", "img/s", *throughputs),
                    ("last epoch with validation", "s", last_epoch["seconds"], baseline_seconds["epoch"]),
                    ("whole process", "s", usage.seconds, baseline_usage.seconds),
                    ("peak host memory", "GB", usage.peak_gigabytes, baseline_usage.peak_gigabytes),
                ]:
                    yield Measurement(f"{name}, {workload}", label, *values)

    def measure_step(self) -> Iterator[Measurement]:
        device = resolve_device(self.args.device)
        configure_training_device(device)
        batches = sample_mosaic_batches(self.args.data, 4, self.args.batch_size)
        batches = [batch.pin_memory() if device.type == "cuda" else batch for batch in batches]
        for name in (f"ps-yolo-{scale}" for scale in self.args.scales):
            eager_throughput = measure_step_throughput(name, batches, device, "fp32", "off")
            for mode in self.args.step_modes or (COMPILE_MODES if device.type == "cuda" else ["off"]):
                throughput = measure_step_throughput(name, batches, device, "auto", mode)
                workload = f"{name}, step without the loader, auto precision, compile {mode}"
                yield Measurement(workload, "eager float32", "img/s", throughput, eager_throughput)

    def measure_families(self) -> Iterator[Measurement]:
        args, device = self.args, resolve_device(self.args.device)
        configure_training_device(device)
        batches = sample_mosaic_batches(args.data, STEP_HYPERPARAMETERS.accumulation_steps, args.batch_size)
        batches_path = str(self.temporary_directory / "batches.pt")
        torch.save(list(map(convert_to_baseline_batch, batches)), batches_path)
        for name in args.configs:
            throughput = measure_step_throughput(name, batches, device, "auto", "off", is_short=True)
            baseline_seconds, _ = self.call_baseline(
                "baseline_benchmarks.time_training_step",
                model_name=BASELINE_MODEL_NAMES[name],
                batches_path=batches_path,
                device=args.device,
            )
            workload = f"{name}, step without the loader, auto precision"
            yield Measurement(workload, "defaults", "img/s", throughput, args.batch_size / baseline_seconds)

    def measure_loader(self) -> Iterator[Measurement]:
        image_cache = ImageCache(read_split(self.args.data, "train"), IMAGE_SIZE)
        image_cache.populate_cache()
        augmenter, batch_size = Augmenter(image_cache, YOLO11_N.augment), self.args.batch_size
        loader = HostBatchLoader(augmenter, batch_size, seed=0, epochs=YOLO11_N.train.epochs)
        batches = loader.iterate_batches(0)

        def load_epoch() -> None:
            for _ in range(loader.batches_per_epoch):
                next(batches)

        cv2.setNumThreads(0)
        seconds = measure_median_seconds(load_epoch, 5)
        baseline_seconds, _ = self.call_baseline(
            "baseline_benchmarks.time_loader", data=self.baseline_data, batch_size=batch_size
        )
        throughputs = (len(image_cache.split) / duration for duration in (seconds, baseline_seconds))
        yield Measurement("augmented samples, one core", "RAM cache", "img/s", *throughputs)

    def measure_loss(self) -> Iterator[Measurement]:
        batches = sample_mosaic_batches(self.args.data, 8, self.args.batch_size)
        model, images = build_model(YOLO11_N.model, len(CLASS_NAMES)), normalize_images(batches[0].images)
        criterion = build_criterion(YOLO11_N.loss, model, mean_object_size=1)
        with torch.no_grad():
            output = model(images)
        output.box_regression.requires_grad_()
        output.class_logits.requires_grad_()

        def compute_losses() -> None:
            for batch in batches:
                losses = criterion(output, batch.targets, criterion.compute_capacity(batch)).losses
                sum(losses.values()).backward()

        seconds = measure_median_seconds(compute_losses, 3)
        batches_path = str(self.temporary_directory / "batches.pt")
        torch.save([convert_to_baseline_batch(batch) | {"img": images} for batch in batches], batches_path)
        baseline_seconds, _ = self.call_baseline("baseline_benchmarks.time_loss", batches_path=batches_path)
        milliseconds = (1e3 * duration / len(batches) for duration in (seconds, baseline_seconds))
        yield Measurement("assigner and loss, with backward", "defaults", "ms", *milliseconds)

    def measure_coco(self) -> Iterator[Measurement]:
        """Both sides read the same two COCO files. The baselines compute only the coco protocol."""
        ground_truth_path, detections_path = self._coco_paths
        paths = {"ground_truth_path": str(ground_truth_path), "detections_path": str(detections_path)}
        split = read_split(ground_truth_path, "val", require_images=False)
        detections = read_detections(detections_path, split)
        command = [*PSYOLO_COMMAND, "eval", "--detections", detections_path, "--data", ground_truth_path]

        def compute_ap() -> float:
            return compute_metrics(split, detections, split.class_names, ["coco"])["coco"]["AP"]

        memory_seconds = measure_median_seconds(compute_ap, 1)
        call_seconds, _ = call_function(
            Path(sys.executable), "scoring.time_evaluate", self.temporary_directory, **paths
        )
        process_seconds = run_process(command, self.environment).seconds
        for package in self.args.evaluators:
            result, _ = self.call_baseline(
                "baseline_benchmarks.time_coco_evaluation", package=package, **paths
            )
            ap, usage = self.call_baseline("baseline_benchmarks.score_coco_files", package=package, **paths)
            if abs(ap - compute_ap()) > 1e-6:
                sys.exit(f"{package} computes AP {ap} and psyolo {compute_ap()}, so their work differs.")
            yield Measurement("coco scores from memory", package, "s", memory_seconds, result["memory"])
            yield Measurement(
                "all scores from files, whole call", package, "s", call_seconds, result["files"]
            )
            yield Measurement("the same, whole process", package, "s", process_seconds, usage.seconds)

    @cached_property
    def _coco_paths(self) -> tuple[Path, Path]:
        split = read_split(self.args.labels, "val", require_images=False)
        return write_coco_files(split, read_detections(self.args.detections, split), self.temporary_directory)

    def measure_eval(self) -> Iterator[Measurement]:
        args = self.args
        settings = {
            "data": self.baseline_data,
            "project": str(self.temporary_directory),
            "device": args.device,
        }
        _, baseline_usage = self.call_baseline(
            "baseline_benchmarks.run_validation", weights=self.baseline_weights, settings=settings
        )
        self._clear_image_cache()
        command = [*PSYOLO_COMMAND, "eval", args.weights, "--data", args.data, "--device", args.device]
        usage = run_process(command, self.environment)
        yield Measurement("eval, whole process", "val", "s", usage.seconds, baseline_usage.seconds)

    def measure_help(self) -> Iterator[Measurement]:
        seconds = [
            measure_median_seconds(lambda command=command: run_process(command, self.environment), 5)
            for command in ([*PSYOLO_COMMAND, "--help"], [self.baseline_command, "help"])
        ]
        yield Measurement("--help", "yolo help", "s", *seconds)

    def _clear_image_cache(self) -> None:
        shutil.rmtree(self.temporary_directory / "cache" / "psyolo", ignore_errors=True)


def measure_step_throughput(
    config_name: str,
    batches: list[Batch],
    device: torch.device,
    precision: str,
    compile_mode: str,
    is_short: bool = False,
) -> float:
    """Return the images per second of TrainStep on `batches`, after compilation and graph capture.

    `is_short` times one pass after one warmup pass, which is too few for graph capture.
    """
    experiment, batch_size = psyolo.get_config(config_name), len(batches[0].images)
    torch.manual_seed(0)
    torch.compiler.reset()  # otherwise earlier variants count toward the recompilation limit
    model = build_model(experiment.model, len(CLASS_NAMES))
    criterion = build_criterion(experiment.loss, model, mean_object_size=15)
    config = replace(experiment.train, precision=precision, batch_size=batch_size)
    train_step = TrainStep(model, criterion, config, device)
    if compile_mode in ("on", "inductor-cuda-graphs"):
        train_step.compile()
    if compile_mode in CUDA_GRAPH_MODES:
        train_step.enable_cuda_graphs()

    # In the warmup call, each shape runs eagerly once and is then captured.
    batches = batches if is_short else batches * 2

    def run_steps() -> None:
        for batch in batches:
            train_step.step(batch, STEP_HYPERPARAMETERS)
        synchronize_device(device)

    return len(batches) * batch_size / measure_median_seconds(run_steps, 1 if is_short else 3)


def write_coco_files(split: Split, detections: Sequence[Detections], directory: Path) -> tuple[Path, Path]:
    """Write COCO ground truth, and results with only the four standard keys, and return their paths."""
    ground_truth_path, detections_path = directory / "val.json", directory / "detections.json"
    entries = [
        {"image_id": image_id, "category_id": label + 1, "bbox": box, "score": score}
        for image_id, image_detections in enumerate(detections)
        for box, score, label in list_coco_rows(image_detections)
        if label >= 0
    ]
    detections_path.write_text(json.dumps(entries))

    columns = split.compute_image_indices(), split.labels + 1, xyxy_to_xywh(split.boxes)
    annotations = [
        {"image_id": image_id, "category_id": category_id, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
        for image_id, category_id, box in zip(*(column.tolist() for column in columns), strict=True)
    ]
    images = [
        {"file_name": name, "width": width, "height": height}
        for name, (width, height) in zip(split.list_image_names(), split.image_sizes.tolist(), strict=True)
    ]
    ground_truth = {
        "images": [image | {"id": index} for index, image in enumerate(images)],
        "categories": [{"id": index, "name": name} for index, name in enumerate(split.class_names, 1)],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    ground_truth_path.write_text(json.dumps(ground_truth))
    return ground_truth_path, detections_path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=REQUIRED_OPTIONS)
    parser.add_argument("--data", type=Path, help="a dataset in VisDrone's layout")
    parser.add_argument("--weights", type=Path, help="trained YOLO11 weights, for eval")
    parser.add_argument("--detections", type=Path, help="detections on the val split of --labels, for coco")
    parser.add_argument("--labels", type=Path, help="the dataset of --detections, which needs no images")
    parser.add_argument(
        "--peer-settings",
        dest="baseline_settings",
        nargs="+",
        choices=TRAIN_SETTINGS,
        default=list(TRAIN_SETTINGS),
        help="Ultralytics' settings, for train",
    )
    parser.add_argument(
        "--evaluators", nargs="+", choices=COCO_EVALUATORS, default=COCO_EVALUATORS, help="for coco"
    )
    parser.add_argument("--scales", nargs="+", choices=["n", "s", "m"], default=["n", "s"])
    parser.add_argument(
        "--configs",
        nargs="+",
        choices=BASELINE_MODEL_NAMES,
        default=BASELINE_MODEL_NAMES,
        help="for families",
    )
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--compile", default="auto", help="psyolo's --train.compile, for train")
    parser.add_argument(
        "--step-modes",
        nargs="+",
        choices=COMPILE_MODES,
        help="values of --train.compile, for step (default: all on CUDA, off on a CPU)",
    )
    add_common_options(parser)
    args = parser.parse_args()
    for workload in args.workloads:
        if missing := [f"--{name}" for name in REQUIRED_OPTIONS[workload] if getattr(args, name) is None]:
            parser.error(f"{workload} requires {' and '.join(missing)}")
    if args.device == "cpu" and set(args.step_modes or ()) & set(CUDA_GRAPH_MODES):
        parser.error("--step-modes with CUDA graphs require --device cuda")
    run_benchmark(TrainingBenchmark, args)


if __name__ == "__main__":
    main()
