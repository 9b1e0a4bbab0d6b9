import json
import subprocess
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import psyolo
from psyolo.analysis.benchmark import measure_forward_seconds
from psyolo.backends import openvino
from psyolo.utils.device import get_device_name, resolve_device
from tests.support.inference import write_video

SCRIPT = """
import sys

import psyolo
from psyolo.cli.main import main

model, source, output_directory = sys.argv[1:]
predictor = psyolo.load(model, min_score=0, max_detections=20)
results = predictor(source)
name = results[0].names[0]
main(["predict", model, source, "--out", output_directory, "--conf", "0", "--max-detections", "20",
      "--classes", name.upper()])
print(name, sum(result.names.count(name) for result in results))
print(sorted({"torch", "torchvision", "matplotlib", "pandas", "scipy"} & sys.modules.keys()))
"""


def extract_export(pattern, directory):
    with tarfile.open(Path(__file__).parents[1] / "saved" / "format-2-exports.tar.xz") as archive:
        archive.extractall(directory, filter="data")
    return min(directory.rglob(pattern))


def test_latency_measurement_accepts_device_string_of_export(tmp_path):
    predictor = psyolo.load(extract_export("*.onnx", tmp_path), image_size=64)
    [seconds] = measure_forward_seconds([predictor], seconds=0)
    assert 0 < seconds < 5
    assert get_device_name(predictor.device) == get_device_name(resolve_device("cpu"))


def test_first_openvino_inference_does_not_overlap_another(tmp_path, monkeypatch):
    request_type, events = openvino.import_runtime().InferRequest, []
    infer = request_type.infer

    def record_inference(*args, **kwargs):
        events.append("start")
        time.sleep(0.05)
        outputs = infer(*args, **kwargs)
        events.append("end")
        return outputs

    monkeypatch.setattr(request_type, "infer", record_inference)
    monkeypatch.setattr(openvino, "_has_inferred", threading.Event())
    backend = psyolo.load(extract_export("*.xml", tmp_path)).backend.divide_threads(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(backend, np.zeros((2, 1, 64, 64, 3), np.uint8)))
    assert events == ["start", "end"] * 2


@pytest.mark.parametrize("pattern", ["*.onnx", "*.xml"])
def test_load_and_predict_on_export_import_no_torch(pattern, tmp_path):
    model_path, video_path = extract_export(pattern, tmp_path), write_video(tmp_path / "clip.mkv", 3)
    command = [sys.executable, "-c", SCRIPT, model_path, video_path, tmp_path / "out"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    *_, counts, heavy_modules = process.stdout.splitlines()
    assert heavy_modules == "[]"
    name, count = counts.rsplit(" ", 1)
    entries = json.loads((tmp_path / "out" / "detections.json").read_text())
    assert [entry["category_name"] for entry in entries] == [name] * int(count)
