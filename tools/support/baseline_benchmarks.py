"""The baselines' side of benchmark.py and benchmark_accuracy.py. It only calls their libraries.

Imports are local, so that the time of a whole process includes only those that its function needs.
"""

import importlib
import os
import time
from typing import Any

import numpy as np

from support.timing import measure_median_seconds


def use_all_cores(_: Any = None) -> None:
    """Override Ultralytics' thread count, which leaves one CPU core idle. It can serve as a callback."""
    import torch

    torch.set_num_threads(len(os.sched_getaffinity(0)))


def time_training(model: str, settings: dict[str, Any]) -> dict[str, float]:
    """Return the seconds of the last epoch: its `training` alone, and the whole `epoch` with validation."""
    from ultralytics import YOLO

    yolo, times = YOLO(model), {}
    if settings["device"] == "cpu":
        yolo.add_callback("on_train_start", use_all_cores)
    yolo.add_callback("on_train_epoch_start", lambda _: times.update(start=time.perf_counter()))
    yolo.add_callback("on_train_epoch_end", lambda _: times.update(trained=time.perf_counter()))
    yolo.add_callback("on_model_save", lambda _: times.update(saved=time.perf_counter()))
    # The default `close_mosaic` would disable mosaic for the whole of a short run.
    yolo.train(optimizer="SGD", pretrained=False, plots=False, close_mosaic=0, **settings)
    return {"training": times["trained"] - times["start"], "epoch": times["saved"] - times["start"]}


def train_and_detect(model: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Train, then detect on the val split with the last weights: with NMS, and with any NMS-free head."""
    from ultralytics import YOLO

    yolo, started_batches = YOLO(model), []
    if settings["device"] == "cpu":
        yolo.add_callback("on_train_start", use_all_cores)
    yolo.add_callback("on_train_batch_start", lambda _: started_batches.append(None))
    yolo.train(pretrained=False, plots=False, val=False, **settings)
    options = {name: settings[name] for name in ("data", "device", "project")}
    # Ultralytics' NMS has a timeout, after which the remaining images of a batch get no detections.
    options |= {"batch": 1, "max_det": 500, "save_json": True, "plots": False}
    nms_by_head: dict[str, bool | None] = {"NMS": None}
    if hasattr(yolo.model.model[-1], "one2one_cv2"):
        nms_by_head["NMS-free"] = False
    return {
        "epochs": len(started_batches) / len(yolo.trainer.train_loader),
        "detections": {
            head: str(YOLO(yolo.trainer.last).val(nms=nms, **options).save_dir / "predictions.json")
            for head, nms in nms_by_head.items()
        },
    }


def run_validation(weights: str, settings: dict[str, Any]) -> None:
    from ultralytics import YOLO

    yolo = YOLO(weights)
    if settings["device"] == "cpu":
        yolo.add_callback("on_val_start", use_all_cores)
    yolo.val(plots=False, **settings)


def time_loader(data: str, batch_size: int) -> float:
    """Return the seconds that one core takes to augment and collate an epoch from the RAM cache."""
    import cv2
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset
    from ultralytics.data.utils import check_det_dataset

    description = check_det_dataset(data)
    config = get_cfg(overrides={"cache": "ram"})
    dataset = build_yolo_dataset(config, description["train"], batch_size, description)
    cv2.setNumThreads(0)
    torch.set_num_threads(1)

    def load_epoch() -> None:
        for start in range(0, len(dataset), batch_size):
            dataset.collate_fn([dataset[index] for index in range(len(dataset))[start : start + batch_size]])

    return measure_median_seconds(load_epoch, 5)


def time_loss(batches_path: str) -> float:
    """Return the seconds of assignment, loss and its backward pass, summed over the saved batches."""
    import torch
    from torch.utils._pytree import tree_map
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    use_all_cores()
    batches = torch.load(batches_path)
    model = DetectionModel("yolo11n.yaml", nc=10, verbose=False).train()
    model.args = get_cfg()
    criterion = model.init_criterion()
    with torch.no_grad():
        outputs = tree_map(lambda tensor: tensor.clone().requires_grad_(), model(batches[0]["img"]))

    def compute_losses() -> None:
        for batch in batches:
            criterion(outputs, batch)[0].sum().backward()

    return measure_median_seconds(compute_losses, 3)


def time_training_step(model_name: str, batches_path: str, device: str) -> float:
    """Return the seconds per step on the saved batches, with one SGD update per pass over them.

    Like Ultralytics' trainer, it uses float32 on a CPU, and half precision and channels-last on CUDA.
    """
    import torch
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel
    from ultralytics.utils.torch_utils import ModelEMA

    use_all_cores()
    batches, is_cuda = torch.load(batches_path), device != "cpu"
    model = DetectionModel(model_name, nc=10, verbose=False).train()
    model.to(device, memory_format=torch.channels_last if is_cuda else torch.contiguous_format)
    model.args = get_cfg()
    optimizer, ema = torch.optim.SGD(model.parameters(), 1e-4, 0.9, nesterov=True), ModelEMA(model)

    def run_steps() -> None:
        for batch in batches:
            with torch.autocast("cuda", enabled=is_cuda):
                loss, _ = model({key: tensor.to(device) for key, tensor in batch.items()})
            loss.sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        optimizer.zero_grad()
        ema.update(model)
        if is_cuda:
            torch.cuda.synchronize()

    return measure_median_seconds(run_steps, 1) / len(batches)


def time_coco_evaluation(package: str, ground_truth_path: str, detections_path: str) -> dict[str, float]:
    """Return `package`'s seconds from loaded data (`memory`) and from the `files`."""
    inputs = _read_coco_files(package, ground_truth_path, detections_path)
    return {
        "memory": measure_median_seconds(lambda: _compute_coco_ap(package, *inputs), 1),
        "files": measure_median_seconds(
            lambda: score_coco_files(package, ground_truth_path, detections_path), 1
        ),
    }


def score_coco_files(package: str, ground_truth_path: str, detections_path: str) -> float:
    """Return `package`'s COCO AP with 500 detections."""
    return _compute_coco_ap(package, *_read_coco_files(package, ground_truth_path, detections_path))


def _read_coco_files(package: str, ground_truth_path: str, detections_path: str) -> tuple[Any, Any]:
    ground_truth = importlib.import_module(package).COCO(ground_truth_path)
    return ground_truth, ground_truth.loadRes(detections_path)


def _compute_coco_ap(package: str, ground_truth: Any, detections: Any) -> float:
    library = importlib.import_module(package)
    evaluator_class = library.COCOeval_faster if package == "faster_coco_eval" else library.COCOeval
    evaluator = evaluator_class(ground_truth, detections, "bbox")
    parameters = evaluator.params
    parameters.maxDets = [1, 10, 500]
    evaluator.params = parameters
    evaluator.evaluate()
    evaluator.accumulate()
    precision = np.asarray(evaluator.eval["precision"])[..., 0, -1]
    return float(precision[precision >= 0].mean())


def convert_weights(layers_path: str, model_name: str, class_names: list[str], output_path: str) -> None:
    """Save the state dicts at `layers_path`, in the order of `list_layers`, as an Ultralytics checkpoint."""
    import torch
    from ultralytics.nn.tasks import DetectionModel

    from support.layers import list_layers

    model = DetectionModel(model_name, nc=len(class_names), verbose=False)
    model.names = dict(enumerate(class_names))
    for layer, state_dict in zip(list_layers(model, model.model[-1]), torch.load(layers_path), strict=True):
        layer.load_state_dict(state_dict)
    torch.save({"model": model, "train_args": {}}, output_path)


def time_last_epoch(model: str, settings: dict[str, Any], cores: list[int]) -> float:
    """Return the seconds of the last epoch with its validation, on `cores`. Skips the final validation."""
    os.sched_setaffinity(0, cores)  # before the imports, which size their thread pools
    from ultralytics import YOLO

    class TimingFinishedError(Exception):
        pass

    def end_epoch(trainer: Any) -> None:
        if trainer.epoch + 1 == settings["epochs"]:
            raise TimingFinishedError(time.perf_counter() - start_times[-1])

    yolo, start_times = YOLO(model), []
    yolo.add_callback("on_train_epoch_start", lambda _: start_times.append(time.perf_counter()))
    yolo.add_callback("on_model_save", end_epoch)
    try:
        yolo.train(optimizer="SGD", pretrained=False, plots=False, close_mosaic=0, **settings)
    except TimingFinishedError as finished:
        return finished.args[0]
    raise RuntimeError("The baseline ended before its last epoch.")
