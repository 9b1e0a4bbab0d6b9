"""The baselines' side of benchmark_predict.py. It only calls Ultralytics and SAHI."""

import shutil
from pathlib import Path
from typing import Any

from support.baseline_benchmarks import use_all_cores
from support.timing import measure_median_seconds

INPUT_SHAPE = (384, 640)  # of a letterboxed 16:9 frame, in psyolo too


def time_frame(weights: str, image_paths: list[str], all_cores: bool = False, **settings: Any) -> float:
    """Return the seconds from a decoded frame to its boxes, averaged over `image_paths`."""
    from ultralytics import YOLO  # first, because it sets the thread count

    import cv2  # isort: skip

    frames, yolo = [cv2.imread(path) for path in image_paths], YOLO(weights, task="detect")
    if all_cores:
        yolo.add_callback("on_predict_start", use_all_cores)
    settings |= {"verbose": False} | _get_size_setting(weights)
    seconds = measure_median_seconds(lambda: [yolo(frame, **settings)[0].boxes.cpu() for frame in frames], 3)
    return seconds / len(frames)


def predict_source(weights: str, **settings: Any) -> None:
    """Save annotated frames as fast as Ultralytics can: streamed, on all cores, with thin unlabeled boxes."""
    from ultralytics import YOLO

    yolo = YOLO(weights, task="detect")
    yolo.add_callback("on_predict_start", use_all_cores)
    settings |= {"save": True, "show_labels": False, "line_width": 1, "verbose": False}
    for _ in yolo.predict(stream=True, **settings | _get_size_setting(weights)):
        pass


def _get_size_setting(weights: str) -> dict[str, Any]:
    return {} if weights.endswith((".pt", ".yaml")) else {"imgsz": INPUT_SHAPE}


def export_onnx(weights: str, class_count: int, output_path: str) -> None:
    """Export a checkpoint or an untrained .yaml model with a static shape, which is Ultralytics' fastest."""
    import torch
    from ultralytics import YOLO
    from ultralytics.nn.tasks import DetectionModel

    if weights.endswith(".yaml"):
        model = DetectionModel(weights, nc=class_count, verbose=False)
        for module in model.modules():  # with the initial statistics, activations decay to denormals
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
        with torch.no_grad():
            model.train()(torch.rand(2, 3, 128, 128))
        weights = str(Path(output_path).with_suffix(".pt"))
        torch.save({"model": model, "train_args": {}}, weights)
    shutil.move(YOLO(weights).export(format="onnx", imgsz=INPUT_SHAPE, simplify=False), output_path)


def time_sahi(
    weights: str, frame_path: str, tile_size: int, tile_count: int, device: str, all_cores: bool
) -> float:
    """Return the seconds of SAHI's tiled prediction on the .npy image at `frame_path`."""
    import numpy as np
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction
    from sahi.slicing import get_slice_bboxes

    image = np.load(frame_path)
    tiling = {
        "slice_height": tile_size,
        "slice_width": tile_size,
        "overlap_height_ratio": 0.2,
        "overlap_width_ratio": 0.2,
    }
    if (actual_count := len(get_slice_bboxes(*image.shape[:2], **tiling))) != tile_count:
        raise SystemExit(f"SAHI uses {actual_count} tiles and psyolo {tile_count}, so the work would differ.")
    model = AutoDetectionModel.from_pretrained(
        "ultralytics", weights, confidence_threshold=0.25, device=device
    )
    if all_cores:
        model.model.add_callback("on_predict_start", use_all_cores)
    return measure_median_seconds(lambda: get_sliced_prediction(image, model, verbose=0, **tiling), 2)
