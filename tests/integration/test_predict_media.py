"""`predict` on streams, TIFF pages and bands, and its output files after an interruption."""

import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import psyolo
from psyolo.checkpoint.weights import Weights
from psyolo.inference.frame import Frame
from psyolo.inference.output_directory import OutputDirectory
from psyolo.inference.sources import read_files
from psyolo.structures import Detections
from tests.support.dataset_writers import write_file
from tests.support.factories import get_cli_error, run_cli
from tests.support.inference import make_metadata, save_random_weights
from tests.support.videos import encode_video, read_frame_times, serve_http

OPTIONS = {"min_score": 0, "max_detections": 5, "precision": "fp32"}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
DETECTIONS = Detections(np.array([[1, 2, 9, 9]], np.float32), np.ones(1, np.float32), np.zeros(1, np.int64))
NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 5), dtype=np.uint8)


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    return save_random_weights(tmp_path_factory.mktemp("weights") / "random.safetensors")


def list_frame_indices(directory):
    return sorted({entry["frame"] for entry in json.loads((directory / "detections.json").read_text())})


def write_frames(directory, frame_count, formats=("pictures",)):
    with OutputDirectory(directory, formats, "camera", make_metadata()) as output:
        for index in range(frame_count):
            output.write(Frame(np.roll(NOISE[..., :3], index**2), None, index, index / 5, 5), DETECTIONS)
        output.finish()
    return output.path


def test_stream_output_keeps_variable_frame_rate(weights_path, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("http_proxy", raising=False)
    times = [0, 2, 4, 6, 50, 54, 190, 192]
    encode_video(tmp_path / "a.mkv", times)
    with serve_http(tmp_path) as (url, _):
        run_cli("predict", weights_path, f"{url}/a.mkv", "--out", tmp_path / "out", *FLAGS)
    assert "40 objects in 8 images" in capsys.readouterr().out
    assert read_frame_times(tmp_path / "out" / "stream.mp4") == pytest.approx(np.divide(times, 100))


def test_tiff_pages_are_frames_with_selected_bands(weights_path, tmp_path):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, np.stack([NOISE] * 3), photometric="minisblack", planarconfig="contig")
    Image.fromarray(NOISE[..., [4, 2, 0]]).save(tmp_path / "expected.png")
    run_cli("predict", weights_path, path, "--out", tmp_path / "out", "--bands", 5, 3, 1, *FLAGS)
    [expected] = psyolo.load(weights_path, **OPTIONS)(tmp_path / "expected.png")
    scores = [entry["score"] for entry in json.loads((tmp_path / "out" / "detections.json").read_text())]
    assert scores == pytest.approx(expected.scores.tolist() * 3, abs=1e-4)
    assert sorted(file.name for file in tmp_path.glob("out/a.tif/*")) == [f"00000{i}.jpg" for i in range(3)]
    with pytest.raises(psyolo.UserError, match="sources include none"):
        psyolo.predict(weights_path, tmp_path / "expected.png", bands=[1])


def test_training_records_bands_and_float_range_for_prediction(tmp_path):
    image = np.ones((64, 64, 5), np.float32) * np.arange(5, dtype=np.float32)
    image[20:40, 20:40] += 0.5
    for split in ("train", "val"):
        write_file(tmp_path / "data" / "labels" / split / "a.txt", "0 0.5 0.5 0.3 0.3\n")
        (image_directory := tmp_path / "data" / "images" / split).mkdir(parents=True)
        tifffile.imwrite(image_directory / "a.tif", image, photometric="minisblack", planarconfig="contig")
    write_file(tmp_path / "data" / "data.yaml", "train: images/train\nval: images/val\nnames: [car]\n")
    flags = ["--train.bands=[4]", "--train.epochs", 1, "--train.image-size", 64, "--train.batch-size", 2]
    run_cli("train", "ps-yolo-n", "--data", tmp_path / "data", "--out", tmp_path / "run", *flags)
    assert Weights.read(tmp_path / "run" / "best.safetensors").metadata.intensity_range == (3, 3.5, (4,))
    [result] = psyolo.load(tmp_path / "run").stream(image_directory / "a.tif")
    assert result.image[[0, 30], [0, 30]].tolist() == [[0, 0, 0], [255, 255, 255]]


def test_summary_counts_one_tiled_image(weights_path, tmp_path, capsys):
    Image.new("RGB", (200, 96)).save(tmp_path / "a.png")
    run_cli("predict", weights_path, tmp_path / "a.png", "--out", tmp_path / "out", "--tile", 128, *FLAGS)
    assert " in 1 image (1 split into tiles), at " in capsys.readouterr().out


@pytest.mark.parametrize("signal_number", [signal.SIGHUP, signal.SIGKILL])
def test_signal_leaves_usable_files_and_rerun_replaces_them(weights_path, tmp_path, signal_number):
    video_path, directory = encode_video(tmp_path / "a.mp4", range(0, 20_000, 20), (32, 32)), tmp_path / "out"
    arguments = [
        "predict",
        weights_path,
        video_path,
        "--out",
        directory,
        "--save",
        "pictures",
        "yolo",
        *FLAGS,
    ]
    command = [sys.executable, "-m", "psyolo", *map(str, arguments)]
    # Under nohup, the child would inherit an ignored SIGHUP.
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ) as process:
        while process.poll() is None and not (directory / "yolo/labels/train/a.mp4" / "000060.txt").exists():
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode != 0
    assert len(list_frame_indices(directory)) > 60 and len(read_frame_times(directory / "a.mp4")) > 20

    other_path = encode_video(tmp_path / "b.mp4", range(0, 60, 20), (32, 32))
    assert "would be overwritten" in get_cli_error(*arguments[:2], other_path, *arguments[3:])
    run_cli(*arguments, "--frames", 3)
    assert list_frame_indices(directory) == [0, 1, 2] and len(read_frame_times(directory / "a.mp4")) == 3
    assert len(list(directory.glob("yolo/labels/train/a.mp4/*"))) == 3
    assert "would be overwritten" in get_cli_error(*arguments)


@pytest.mark.parametrize("missing_bytes", [1, 600, 20_000])
@pytest.mark.parametrize(("output_format", "name"), [("pictures", "camera.mp4"), ("json", "detections.json")])
def test_full_disk_leaves_usable_recording_that_rerun_does_not_replace(
    tmp_path, output_format, name, missing_bytes
):
    file_size = (write_frames(tmp_path / "complete", 200, [output_format]) / name).stat().st_size
    limits, directory = resource.getrlimit(resource.RLIMIT_FSIZE), tmp_path / "out"
    resource.setrlimit(resource.RLIMIT_FSIZE, (file_size - missing_bytes, limits[1]))
    try:
        with pytest.raises(psyolo.UserError, match="Cannot write"):
            write_frames(directory, 200, [output_format])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(list_frame_indices(directory)) > 50
    if output_format == "pictures":
        assert count_playable_frames(directory / name) > 50
    with pytest.raises(psyolo.UserError, match="would be overwritten"):
        write_frames(directory, 2, [output_format])


def count_playable_frames(path):
    return len(list(read_files([path], None, lambda message: None)))


def test_concurrent_predictions_get_separate_default_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outputs = [OutputDirectory(None, [], "camera", make_metadata()) for _ in range(2)]
    competitor = OutputDirectory(Path("runs/predict"), [], "camera", make_metadata())
    frame = Frame(NOISE[..., :3], None, 0, 0)
    with outputs[0], outputs[1]:
        for output in outputs:
            output.write(frame, DETECTIONS)
        assert [output.path.name for output in outputs] == ["predict", "predict-2"]
        with pytest.raises(psyolo.UserError, match="Another prediction is writing"), competitor:
            competitor.write(frame, DETECTIONS)
    assert list_frame_indices(outputs[0].path) == [0]
