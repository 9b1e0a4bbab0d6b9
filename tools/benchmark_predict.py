#!/usr/bin/env python3
"""Time prediction against Ultralytics and SAHI, with the same weights and real frames."""

import argparse
import ast
import importlib.util
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np
import yaml
from support.baseline_prediction import INPUT_SHAPE
from support.benchmarking import PSYOLO_COMMAND, Benchmark, Measurement, add_common_options, run_benchmark
from support.datasets import IMAGE_SIZE, write_subset
from support.timing import measure_median_seconds, run_process

import psyolo
from psyolo.backends.base import EXPORT_FORMATS
from psyolo.checkpoint.weights import Weights
from psyolo.data.formats.discovery import read_split
from psyolo.data.image_io import read_image
from psyolo.inference.predictor import Predictor
from psyolo.inference.tiling import compute_tile_windows

WORKLOADS = ("exports", "frame", "backends", "other", "folder", "video", "tiles")
FULL_HD, UHD, TILE_SIZE = (1920, 1080), (3840, 2160), 640
# The export format of each backend, and whether it is quantized to INT8.
BACKENDS = {"onnx": ("onnx", False), "openvino": ("openvino", False), "openvino-int8": ("openvino", True)}
GPU_BATCH_SIZE = 32
CALIBRATION_STEP = 8  # INT8 exports are calibrated on every Nth image of --data


class PredictionBenchmark(Benchmark):
    @cached_property
    def image_paths(self) -> list[Path]:
        """The 16:9 images of the val split."""
        split = read_split(self.args.data, "val")
        paths, (widths, heights) = list(split.iterate_image_paths()), split.image_sizes.T
        wide_paths = [paths[index] for index in np.flatnonzero(abs(widths / heights - 16 / 9) < 0.01)]
        if not wide_paths and self.args.workloads != ["frame"]:
            raise SystemExit("The baseline's exports and the video require 16:9 val images.")
        return wide_paths or paths

    @cached_property
    def sample_paths(self) -> list[Path]:
        return self.image_paths[:: len(self.image_paths) // 16 + 1]

    @cached_property
    def export_directory(self) -> Path:
        directory = self.args.exports or self.temporary_directory / "exports"
        directory.mkdir(parents=True, exist_ok=True)
        return directory.absolute()

    @cached_property
    def calibration_data(self) -> Path:
        return write_subset(self.args.data, CALIBRATION_STEP, self.temporary_directory / "calibration")

    @cached_property
    def thresholds(self) -> dict[str, object]:
        """The baseline's settings that select the same boxes as psyolo's defaults."""
        config = psyolo.load(self.args.weights, device="cpu").config
        return {"conf": config.min_score, "iou": config.nms_iou, "agnostic_nms": True}

    def export_psyolo_model(self, weights: Path, backend: str) -> Path:
        export_format, int8 = BACKENDS[backend]
        name = "other" if weights == self.args.other else "weights"
        path = EXPORT_FORMATS[export_format].get_model_path(
            self.export_directory / f"psyolo-{name}-{backend}"
        )
        if not path.exists():
            psyolo.export(
                weights, export_format, path, int8=int8, data=self.calibration_data if int8 else None
            )
        return path

    def export_baseline_model(self, backend: str, model_name: str | None = None) -> str:
        """Export --weights, or the untrained architecture `model_name`, with the baseline."""
        onnx_path = self.export_directory / f"baseline-{model_name or 'weights'}.onnx"
        if not onnx_path.exists():
            weights = f"{model_name}.yaml" if model_name else self.baseline_weights
            class_count = len(Weights.read(self.args.weights).metadata.class_names)
            arguments = {"weights": weights, "class_count": class_count, "output_path": str(onnx_path)}
            self.call_baseline("baseline_prediction.export_onnx", **arguments)
        export_format, int8 = BACKENDS[backend]
        if export_format == "onnx":
            return str(onnx_path)
        directory = onnx_path.with_name(f"{onnx_path.stem}{'_int8' * int8}_openvino_model")
        if not directory.exists():
            import onnx

            proto, paths = onnx.load(onnx_path), self.sample_paths if int8 else []
            batches = [cv2.resize(read_image(path), INPUT_SHAPE[::-1])[None] for path in paths]
            directory.mkdir()
            # Ultralytics' own conversion requires torch.jit.trace, which torch 2.16 has dropped.
            EXPORT_FORMATS["openvino"].export_model(proto, "{}", directory / "model.xml", batches)
            properties = {entry.key: entry.value for entry in proto.metadata_props}
            metadata = {
                key: ast.literal_eval(properties[key]) for key in ("stride", "batch", "imgsz", "names")
            }
            (directory / "metadata.yaml").write_text(yaml.safe_dump(metadata | {"task": "detect"}))
        return str(directory)

    def measure_exports(self) -> Iterator[Measurement]:
        """Only fill --exports, for later runs."""
        for backend in self.args.backends:
            self.export_psyolo_model(self.args.weights, backend)
            self.export_baseline_model(backend)
            if self.args.other:
                self.export_psyolo_model(self.args.other, backend)
                self.export_baseline_model(backend, "yolo11s")
        yield from ()

    def measure_frame(self) -> Iterator[Measurement]:
        predictor = psyolo.load(self.args.weights, device=self.args.device)
        workload = f"one frame, PyTorch, psyolo in {predictor.backend.precision}"
        latency = self._time_frame(predictor)
        best_settings = {"all_cores": True} if self.args.device == "cpu" else {"quantize": 16}
        for label, settings in {"defaults": {}, "best": best_settings}.items():
            baseline_latency = self._time_baseline_frame(self.baseline_weights, **settings)
            yield Measurement(workload, label, "ms", latency, baseline_latency)

    def measure_backends(self) -> Iterator[Measurement]:
        default_latency = self._time_baseline_frame(self.baseline_weights)
        for backend in self.args.backends:
            latency = self._time_frame(psyolo.load(self.export_psyolo_model(self.args.weights, backend)))
            yield Measurement(f"one frame, {backend}", "defaults", "ms", latency, default_latency)
            baseline_latency = self._time_baseline_frame(self.export_baseline_model(backend), all_cores=True)
            yield Measurement(f"one frame, {backend}", backend, "ms", latency, baseline_latency)

    def measure_other(self) -> Iterator[Measurement]:
        """Compare the model of --other with the baseline's YOLO11 at IMAGE_SIZE, on each backend."""
        args, is_cpu = self.args, self.args.device == "cpu"
        size = {"image_size": args.other_size} if args.other_size else {}
        for backend in args.backends if is_cpu else ["PyTorch, float16"]:
            weights = self.export_psyolo_model(args.other, backend) if is_cpu else args.other
            predictor = psyolo.load(weights, device=args.device, **size)
            latency = self._time_frame(predictor)
            for label, name in {"--weights": None, "untrained YOLO11-s": "yolo11s"}.items():
                if is_cpu:
                    path, settings = self.export_baseline_model(backend, name), {"all_cores": True}
                else:
                    path, settings = f"{name}.yaml" if name else self.baseline_weights, {"quantize": 16}
                workload = f"one frame, --other at {predictor.image_size} px, {backend}"
                yield Measurement(workload, label, "ms", latency, self._time_baseline_frame(path, **settings))

    def measure_folder(self) -> Iterator[Measurement]:
        image_directory = self.temporary_directory / "frames"
        image_directory.mkdir(exist_ok=True)
        paths = self.image_paths * self.args.copies
        for index, path in enumerate(paths):
            shutil.copyfile(path, image_directory / f"{index:06}{path.suffix}")
        yield from self._time_commands(f"{len(paths)} JPEGs", image_directory)

    def measure_video(self) -> Iterator[Measurement]:
        """Predict on a video that pans across each sample image."""
        if not importlib.util.find_spec("av"):
            print("Skipped the video, because PyAV is not installed.")
            return
        from psyolo.inference.video import VideoWriter

        video_path, (width, height), offsets = self.temporary_directory / "pan.mp4", FULL_HD, range(0, 64, 4)
        paths = self.sample_paths * self.args.copies
        if not video_path.exists():
            writer = VideoWriter(video_path, 30, width, height)
            for path in paths:
                image = cv2.resize(read_image(path), (width + offsets.stop, height))
                for left in offsets:
                    writer.write(image[:, left : left + width])
            writer.close()
        yield from self._time_commands(f"{len(paths) * len(offsets)} frames of 1080p video", video_path)

    def measure_tiles(self) -> Iterator[Measurement]:
        """Predict on a 4K frame, which is a 2×2 grid of sample images."""
        quadrants = [cv2.resize(read_image(path), FULL_HD) for path in (self.sample_paths * 4)[:4]]
        frame = np.vstack([np.hstack(quadrants[:2]), np.hstack(quadrants[2:])])
        np.save(frame_path := self.temporary_directory / "4k.npy", frame)
        predictor = psyolo.load(self.args.weights, device=self.args.device, tile=TILE_SIZE)
        seconds = measure_median_seconds(lambda: predictor(frame), 2)
        tile_count = (
            len(compute_tile_windows(*UHD, TILE_SIZE, 0.2)) - 1
        )  # the first window is the whole frame
        for label in ("defaults", "best"):
            baseline_seconds, _ = self.call_baseline(
                "baseline_prediction.time_sahi",
                weights=self.baseline_weights,
                frame_path=str(frame_path),
                tile_size=TILE_SIZE,
                tile_count=tile_count,
                device=self.args.device,
                all_cores=label == "best",
            )
            workload = f"a 4K frame in {tile_count} tiles and whole"
            yield Measurement(workload, f"SAHI, {label}", "s", seconds, baseline_seconds)

    def _time_frame(self, predictor: Predictor) -> float:
        """Return the milliseconds from a decoded frame to its boxes."""
        frames = list(map(read_image, self.sample_paths))
        return 1e3 * measure_median_seconds(lambda: list(map(predictor, frames)), 3) / len(frames)

    def _time_baseline_frame(self, weights: str, **settings: object) -> float:
        settings |= self.thresholds | {
            "image_paths": list(map(str, self.sample_paths)),
            "device": self.args.device,
        }
        return 1e3 * self.call_baseline("baseline_prediction.time_frame", weights=weights, **settings)[0]

    def _time_commands(self, workload: str, source: Path) -> Iterator[Measurement]:
        """Time whole processes, all of which save the frames with their boxes drawn."""
        args, workload = self.args, f"{workload}, whole process"
        settings = self.thresholds | {"source": str(source), "device": args.device}
        settings |= {"project": str(self.temporary_directory / "predictions")}
        options = (f"{name}={value}" for name, value in (settings | {"model": self.baseline_weights}).items())
        seconds = self._time_psyolo_command(args.weights, source)
        default_seconds = run_process([self.baseline_command, "predict", *options], self.environment).seconds
        shutil.rmtree(str(settings["project"]))
        yield Measurement(workload, "defaults", "s", seconds, default_seconds)

        def time_baseline(weights: str, **best_settings: object) -> float:
            arguments = settings | best_settings
            _, usage = self.call_baseline("baseline_prediction.predict_source", weights=weights, **arguments)
            shutil.rmtree(str(settings["project"]))
            return usage.seconds

        if args.device != "cpu":
            best_seconds = time_baseline(self.baseline_weights, quantize=16, batch=GPU_BATCH_SIZE)
            yield Measurement(workload, f"float16, batch {GPU_BATCH_SIZE}", "s", seconds, best_seconds)
            return
        for backend in args.backends:
            seconds = self._time_psyolo_command(self.export_psyolo_model(args.weights, backend), source)
            yield Measurement(f"{workload}, {backend}", "defaults", "s", seconds, default_seconds)
            best_seconds = time_baseline(self.export_baseline_model(backend))
            yield Measurement(f"{workload}, {backend}", backend, "s", seconds, best_seconds)

    def _time_psyolo_command(self, weights: Path, source: Path) -> float:
        output_directory = self.temporary_directory / "predictions"
        options = [weights, source, "--out", output_directory, "--device", self.args.device]
        seconds = run_process([*PSYOLO_COMMAND, "predict", *options], self.environment).seconds
        shutil.rmtree(output_directory)
        return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    parser.add_argument("--data", type=Path, required=True, help="a dataset with 16:9 val images")
    parser.add_argument("--weights", type=Path, required=True, help="trained YOLO11 weights")
    parser.add_argument("--other", type=Path, help="any trained weights, for the workload `other`")
    parser.add_argument("--other-size", type=int, help="the image size for --other (default: its own)")
    parser.add_argument("--backends", nargs="*", choices=BACKENDS, default=list(BACKENDS), help="on a CPU")
    parser.add_argument("--exports", type=Path, help="keep the exports of these weights here, and reuse them")
    parser.add_argument("--copies", type=int, default=1, help="repeat the directory's and the video's frames")
    add_common_options(parser)
    args = parser.parse_args()
    if "other" in args.workloads and args.other is None:
        parser.error("the workload `other` requires --other")
    if (image_size := Weights.read(args.weights).metadata.image_size) != IMAGE_SIZE:
        parser.error(f"--weights has image size {image_size}, but the baseline runs at {IMAGE_SIZE}")
    run_benchmark(PredictionBenchmark, args)


if __name__ == "__main__":
    main()
