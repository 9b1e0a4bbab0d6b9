"""No output option of any command replaces a file that the command did not write."""

import json
import shutil

import numpy as np
import pytest

from psyolo.cli.commands import app
from psyolo.cli.main import list_flags
from psyolo.data.detection_files import write_coco_results
from psyolo.data.formats.discovery import read_split
from tests.support.factories import MINIMAL_FLAGS, get_cli_error, make_detections, run_cli

STUDY_FILES = [f"table4.{suffix}" for suffix in ("json", "md", "csv", "tex", "html")]
RUN_FILES = ["config.json", "best.safetensors", "last.safetensors", "results.csv", "metrics.json"]
# For each output option: the files that it writes in its directory, or [""] if it names a file.
OUTPUT_FILES = {
    **{(command, "--json"): [""] for command in ("check", "eval", "export", "compare", "bench", "info")},
    ("check", "--out"): ["dataset.png", "dataset.json"],
    ("train", "--out"): [*RUN_FILES, "pictures/{val_stem}.jpg"],
    ("eval", "--save-coco"): [""],
    ("eval", "--save-visdrone"): ["{val_stem}.txt"],
    ("predict", "--out"): ["detections.json", "{val_stem}.jpg", "yolo/labels/train/{val_stem}.txt"],
    ("export", "--out"): [""],
    ("reproduce", "--out"): [*STUDY_FILES, "complex-test-stand-in.txt"],
    ("figures", "--out"): ["ap-by-size.png", "ap-by-size.json"],
    ("download", "--out"): ["VisDrone2019-DET-val/images/{val_stem}.jpg"],
}
ALIASED_OPTIONS = {("demo", "--out"), ("prune", "--out")}  # passed to train


@pytest.fixture(scope="module")
def val_split(synthetic_dataset):
    return read_split(synthetic_dataset, "val")


@pytest.fixture(scope="module")
def commands(synthetic_dataset, trained_run_directory, val_split, tmp_path_factory):
    """Valid arguments of each command, without output options."""
    path, data = tmp_path_factory.mktemp("detections") / "val.json", ["--data", synthetic_dataset]
    detections = [
        make_detections(image.boxes, np.ones(len(image.boxes)), image.labels) for image in val_split
    ]
    write_coco_results(path, val_split, detections)
    return {
        "check": [synthetic_dataset, "--imgsz", 64],
        "train": ["ps-yolo-n", *data, *MINIMAL_FLAGS],
        "eval": ["--detections", path, *data],
        "predict": [trained_run_directory, val_split.get_image_path(0), "--save", "pictures", "yolo"],
        "export": [trained_run_directory],
        "reproduce": ["table4", "--rows", "RT-DETR-R18", "--detections", f"RT-DETR-R18={path}", *data],
        "compare": [path, path, "--resamples", 100, *data],
        "figures": [path, *data],
        "bench": ["ps-yolo-n", "--imgsz", 64, "--seconds", 0, "--batch", 1],
        "info": ["ps-yolo-n"],
        "download": ["visdrone", "--splits", "val", "--mirror", "invalid"],
    }


def test_table_lists_every_output_option():
    options = {(command, flag) for command in app for flag in list_flags(command)}
    outputs = {option for option in options if option[1].startswith(("--out", "--json", "--save-"))}
    assert outputs == OUTPUT_FILES.keys() | ALIASED_OPTIONS | {("import", "--out")}


def test_import_keeps_existing_weights(tmp_path):
    (checkpoint_path := tmp_path / "best.pt").touch()
    (weights_path := tmp_path / "best.safetensors").write_text("mine")
    for options in ([], ["--out", weights_path]):
        assert "would be overwritten" in get_cli_error("import", checkpoint_path, *options)
    assert weights_path.read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "flag", "name"), [(*option, name) for option, names in OUTPUT_FILES.items() for name in names]
)
def test_foreign_file_is_kept(commands, val_split, trained_run_directory, tmp_path, command, flag, name):
    image_path = val_split.get_image_path(0)
    contents = [b'{"title": "My notes"}\n']
    if not name:  # an option that names a file can name any file
        paths = [image_path, *map(trained_run_directory.joinpath, ["best.safetensors", "config.json"])]
        results = [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}]
        contents += [
            *(path.read_bytes() for path in paths),
            b"0 0.5 0.5 0.1 0.1\n",
            json.dumps(results).encode(),
        ]
    path = tmp_path / "output" / name.format(val_stem=image_path.stem)
    path.parent.mkdir(parents=True, exist_ok=True)
    for content in contents:
        path.write_bytes(content)
        assert str(tmp_path / "output") in get_cli_error(
            command, *commands[command], flag, tmp_path / "output"
        )
        assert path.read_bytes() == content


def test_eval_report_cannot_replace_metrics_of_run(commands, trained_run_directory, tmp_path):
    path = shutil.copytree(trained_run_directory, tmp_path / "run") / "metrics.json"
    assert "would be overwritten" in get_cli_error("eval", *commands["eval"], "--json", path)


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("check", ["--json", "--out"]),
        ("eval", ["--json", "--save-coco", "--save-visdrone"]),
        ("compare", ["--json"]),
        ("bench", ["--json"]),
        ("info", ["--json"]),
        ("reproduce", ["--out"]),
    ],
)
def test_rerun_replaces_own_output(commands, tmp_path, monkeypatch, command, flags):
    # Rendering is slow. An earlier PDF is recognized by its creator.
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, file, **options: file.write(b"/Creator (psyolo)")
    )
    arguments = [*commands[command], *(token for flag in flags for token in (flag, tmp_path / flag[2:]))]
    run_cli(command, *arguments)
    inodes = {path: path.stat().st_ino for path in tmp_path.rglob("[!.]*") if path.is_file()}
    run_cli(command, *arguments)
    assert inodes and all(path.stat().st_ino != inode for path, inode in inodes.items())
    if "--json" in flags:
        other_command = "eval" if command == "info" else "info"
        error = get_cli_error(other_command, *commands[other_command], "--json", tmp_path / "json")
        assert "would be overwritten" in error
