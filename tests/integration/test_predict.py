"""`predict`, `evaluate` and `load` with a real model."""

import json
import shutil
import subprocess
import sys
import tracemalloc

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import psyolo
from psyolo.checkpoint.weights import Weights
from psyolo.data.formats.discovery import read_split
from psyolo.inference.predictor import Predictor
from tests.support.factories import get_cli_error, run_cli
from tests.support.inference import save_random_weights, write_video

OPTIONS = {"min_score": 0, "max_detections": 5, "precision": "fp32"}
# The settings whose defaults differ between `predict` and `evaluate`.
OPTIONS |= {"multi_label": True, "nms_iou": 0.7}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return save_random_weights(tmp_path_factory.mktemp("weights") / "random.safetensors")


@pytest.fixture
def image_directory(synthetic_dataset, tmp_path):
    return shutil.copytree(synthetic_dataset / "VisDrone2019-DET-val" / "images", tmp_path / "images")


def read_entries(output_directory):
    return json.loads((output_directory / "detections.json").read_text())


def evaluate_to_entries(weights_path, dataset, json_path, **options):
    psyolo.evaluate(weights_path, dataset, save_coco=json_path, **options)
    return json.loads(json_path.read_text())


def test_predict_outputs_match_predictor_and_evaluate(
    weights_path, synthetic_dataset, image_directory, tmp_path
):
    output_directory, save_flags = tmp_path / "out", ["--save", "pictures", "yolo", "visdrone"]
    run_cli("predict", weights_path, image_directory, "--out", output_directory, *save_flags, *FLAGS)
    [expected] = psyolo.load(weights_path, **OPTIONS)(image_directory / "scene_0003.jpg")
    entries = read_entries(output_directory)[-5:]
    assert [(entry["file_name"], entry["category_name"]) for entry in entries] == [
        ("scene_0003.jpg", name) for name in expected.names
    ]
    yolo_boxes = np.loadtxt(output_directory / "yolo/labels/train/scene_0003.txt")[:, 1:] * [
        512,
        384,
        512,
        384,
    ]
    centers, sizes = np.hsplit(yolo_boxes, 2)
    np.testing.assert_allclose(
        np.hstack([centers - sizes / 2, centers + sizes / 2]), expected.boxes, atol=0.01
    )
    assert Image.open(output_directory / "scene_0003.jpg").size == (512, 384)

    for other_entries in (
        evaluate_to_entries(weights_path, synthetic_dataset, tmp_path / "a.json", **OPTIONS),
        evaluate_to_entries(
            None, synthetic_dataset, tmp_path / "b.json", detections=output_directory / "visdrone"
        ),
    ):
        for entry, other_entry in zip(entries, other_entries[-5:], strict=True):
            assert entry["category_id"] == other_entry["category_id"]
            assert entry["bbox"] == pytest.approx(other_entry["bbox"], abs=0.01)


def test_predict_overwrites_no_input_or_output(weights_path, image_directory, tmp_path):
    for name in ("a.jpg", "A.JPG", "a.png", "a.png.jpg"):
        shutil.copy(image_directory / "scene_0000.jpg", image_directory / name)
    (image_directory / "corrupt.jpg").write_bytes(b"")
    snapshot = {path: path.read_bytes() for path in image_directory.iterdir()}
    command = ["predict", weights_path, image_directory, *FLAGS, "--out"]
    assert "is also an input" in get_cli_error(*command, image_directory)
    assert "corrupt.jpg" in get_cli_error(*command, tmp_path / "out")
    assert len({path.name.lower() for path in tmp_path.glob("out/*.jpg")}) == len(snapshot) - 1
    assert len({entry["image_id"] for entry in read_entries(tmp_path / "out")}) == len(snapshot) - 1
    assert "would be overwritten" in get_cli_error(*command, tmp_path / "out")
    assert snapshot == {path: path.read_bytes() for path in image_directory.iterdir()}


def test_predict_on_videos_writes_h264_with_same_fps_and_colors(weights_path, tmp_path):
    video_paths = [write_video(tmp_path / name, 9) for name in ("clip: 100%d.mkv", "second.mkv")]
    run_cli("predict", weights_path, *video_paths, "--out", tmp_path / "out", *FLAGS)
    assert [entry["frame"] for entry in read_entries(tmp_path / "out")] == np.repeat(range(9), 5).tolist() * 2
    for video_path in video_paths:
        with av.open(str(tmp_path / "out" / f"{video_path.stem}.mp4")) as container:
            [stream] = container.streams
            assert (stream.cctx.name, stream.cctx.pix_fmt) == ("h264", "yuv420p")
            assert float(stream.average_rate) == pytest.approx(12, abs=0.01)  # Matroska rounds to 1 ms
            colors = [
                np.median(frame.to_ndarray(format="rgb24"), (0, 1)) for frame in container.decode(stream)
            ]
        np.testing.assert_allclose(colors, [(200, 10 * index, 30) for index in range(9)], atol=5)


def test_predict_on_corrupt_video_reads_to_end_and_fails(weights_path, tmp_path):
    video_path, rng = tmp_path / "flight.mp4", np.random.default_rng(0)
    with av.open(str(video_path), "w") as container:
        stream = container.add_stream("h264", 25, {"g": "5", "bf": "0"}, width=96, height=64)
        for _ in range(60):
            frame = av.VideoFrame.from_ndarray(rng.integers(256, size=(64, 96, 3), dtype=np.uint8), "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    content = bytearray(video_path.read_bytes())
    start, length = len(content) // 3, len(content) // 15
    content[start : start + length] = bytes(length)
    video_path.write_bytes(content)
    shutil.copy(video_path, tmp_path / "caf\udce9.mp4")  # a name that is not UTF-8
    message = get_cli_error("predict", weights_path, tmp_path, "--out", tmp_path / "out", *FLAGS)
    assert "2 of the files" in message
    frame_indices = {entry["frame"] for entry in read_entries(tmp_path / "out")}
    assert 45 < len(frame_indices) < 60
    assert (min(frame_indices), max(frame_indices)) == (0, 59)


def test_predict_deduplicates_sources_and_applies_image_size(weights_path, image_directory, tmp_path):
    paths = sorted(image_directory.iterdir())[:2]
    run_cli("predict", weights_path, *paths, paths[0], "--out", tmp_path / "out", "--image-size", 192, *FLAGS)
    results = psyolo.load(save_random_weights(tmp_path / "192.safetensors", image_size=192), **OPTIONS)(paths)
    assert [entry["bbox"][0] for entry in read_entries(tmp_path / "out")] == pytest.approx(
        [box[0] for result in results for box in result.boxes], abs=0.01
    )


def test_predict_peak_memory_is_independent_of_video_length(weights_path, tmp_path):
    def measure_peak_bytes(frame_count):
        video_path = write_video(tmp_path / f"{frame_count}.mkv", frame_count, (640, 480))
        tracemalloc.start()
        try:
            psyolo.predict(weights_path, video_path, tmp_path / str(frame_count), **OPTIONS)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(35) < measure_peak_bytes(10) + 8 * 640 * 480 * 3


def test_predict_on_camera_finalizes_files_after_interrupt(weights_path, tmp_path, monkeypatch):
    video_path, video_capture = write_video(tmp_path / "camera.mkv", 20), cv2.VideoCapture
    predict_image, call_indices = Predictor.predict_image, iter(range(100))

    def interrupt_after_four_frames(self, image):
        if next(call_indices) >= 4:
            raise KeyboardInterrupt
        return predict_image(self, image)

    monkeypatch.setattr(
        cv2, "VideoCapture", lambda index: video_capture(str(video_path)) if index == 7 else None
    )
    monkeypatch.setattr(Predictor, "predict_image", interrupt_after_four_frames)
    with pytest.raises(SystemExit, match="130"):
        run_cli("predict", weights_path, 7, "--out", tmp_path / "out", *FLAGS)
    assert len(read_entries(tmp_path / "out")) == 4 * 5
    with av.open(str(tmp_path / "out" / "camera.mp4")) as container:
        assert len(list(container.decode())) == 4


def test_predict_without_readable_frame_writes_nothing(weights_path, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(b"no video")
    command = ["predict", weights_path, "--out", tmp_path / "out"]
    assert "No image could be read" in get_cli_error(*command, tmp_path / "clip.mp4")
    assert "no file or directory" in get_cli_error(*command, tmp_path / "missing.jpg")
    assert not (tmp_path / "out").exists()


def test_evaluate_is_independent_of_batch_size(weights_path, mutable_dataset, tmp_path):
    Image.new("RGB", (200, 512), "green").save(read_split(mutable_dataset, "val").get_image_path(1))
    scores = []
    for batch_size in (1, 3):
        options = {"batch_size": batch_size, "min_score": 0, "max_detections": 60}
        entries = evaluate_to_entries(weights_path, mutable_dataset, tmp_path / "entries.json", **options)
        scores.append([entry["score"] for entry in entries])
    assert len(scores[0]) == 4 * 60
    assert scores[1] == pytest.approx(scores[0], rel=1e-4)


def test_evaluate_reports_recall_lost_to_max_detections(weights_path, synthetic_dataset, capsys):
    object_count = len(read_split(synthetic_dataset, "val").boxes)
    run_cli("eval", weights_path, "--data", synthetic_dataset, "--max-detections", 2)
    assert f"{100 * (object_count - 4 * 2) / object_count:.2f} points of recall" in capsys.readouterr().out


def test_evaluate_with_tiles_matches_predictor(weights_path, synthetic_dataset, tmp_path):
    options = OPTIONS | {"tile": 320, "max_detections": 30}
    results = psyolo.load(weights_path, **options)(read_split(synthetic_dataset, "val").iterate_image_paths())
    entries = evaluate_to_entries(weights_path, synthetic_dataset, tmp_path / "entries.json", **options)
    assert len(results[0].scores) > 30  # the limit applies to each tile
    expected_corners = np.concatenate([result.boxes[:, :2] for result in results])
    np.testing.assert_allclose([entry["bbox"][:2] for entry in entries], expected_corners, atol=0.01)


def test_commands_accept_run_directory(trained_run_directory, synthetic_dataset, image_directory, tmp_path):
    run_directory = shutil.copytree(trained_run_directory, tmp_path / "run")
    (run_directory / "last.safetensors").write_bytes(b"")  # only the best weights may be read
    best_path = run_directory / "best.safetensors"
    assert psyolo.load(run_directory).metadata == Weights.read(best_path).metadata
    run_cli("predict", run_directory, image_directory, "--out", tmp_path / "out", *FLAGS)
    assert len(read_entries(tmp_path / "out")) == 4 * 5
    run_cli("eval", run_directory, "--data", synthetic_dataset, "--json", tmp_path / "metrics.json")
    assert json.loads((tmp_path / "metrics.json").read_text()) == json.loads(
        (run_directory / "metrics.json").read_text()
    )
    run_cli("info", run_directory, "--json", tmp_path / "info.json")
    assert (
        json.loads((tmp_path / "info.json").read_text())["training"]
        == Weights.read(best_path).metadata.training
    )
    with pytest.raises(psyolo.UserError, match=r"best\.safetensors"):
        psyolo.evaluate(run_directory, synthetic_dataset, save_coco=best_path)


def test_scoring_imports_no_torch_and_load_changes_no_process_state(
    weights_path, synthetic_dataset, tmp_path
):
    (tmp_path / "empty.json").write_text("[]")
    program = """
import ctypes, logging, os, sys, psyolo
weights_path, dataset, detections_path = sys.argv[1:]
assert psyolo.evaluate(data=dataset, detections=detections_path)["coco"]["AP"] == 0
assert "torch" not in sys.modules

import numpy, torch
def get_state():
    return dict(os.environ), logging.root.handlers[:], torch.get_num_threads(), torch.is_grad_enabled()
initial_state, ctypes.CDLL = get_state(), None  # mallopt is called through ctypes
psyolo.load(weights_path, device="cpu")(numpy.zeros((64, 64, 3), numpy.uint8))
assert get_state() == initial_state
assert "openvino_telemetry" not in sys.modules
"""
    command = [sys.executable, "-c", program, weights_path, synthetic_dataset, tmp_path / "empty.json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
