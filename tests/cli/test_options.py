"""Parsing of the config overrides and their short flags, and the help pages."""

import re

import pytest

import psyolo
from psyolo.cli.commands import app
from psyolo.inference.config import InferenceConfig
from psyolo.utils.config import iterate_fields
from tests.support.factories import get_cli_error, run_cli

TRAINING_FLAGS = "--epochs 2 --batch 4 --imgsz 96 --lr 0.1 --device cpu --seed 7"
TRAINING_OVERRIDES = {
    "train.epochs": "2",
    "train.batch_size": "4",
    "train.image_size": "96",
    "train.learning_rate": "0.1",
    "train.device": "cpu",
    "train.seed": "7",
}
INFERENCE_FLAGS = "--batch 4 --imgsz 96 --conf 0.3 --iou 0.5 --device cpu"
INFERENCE_OPTIONS = {
    "batch_size": "4",
    "image_size": "96",
    "min_score": "0.3",
    "nms_iou": "0.5",
    "device": "cpu",
}


def parse_options(arguments):
    options = app.parse_args(arguments.split())[1].kwargs
    return {name: value for name, value in options.items() if name != "data"}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (f"train config --data . {TRAINING_FLAGS}", TRAINING_OVERRIDES),
        (f"reproduce study {TRAINING_FLAGS}", TRAINING_OVERRIDES),
        (f"demo {TRAINING_FLAGS}", TRAINING_OVERRIDES),
        (f"info config {TRAINING_FLAGS}", TRAINING_OVERRIDES),
        (f"eval weights --data . {INFERENCE_FLAGS}", INFERENCE_OPTIONS),
        (f"predict weights image {INFERENCE_FLAGS}", INFERENCE_OPTIONS),
        ("check . --imgsz 96", {"train.image_size": "96"}),
        (
            "bench config --batch 1 8 --imgsz 96 --device cpu",
            {"batch_sizes": [1, 8], "train.image_size": "96", "device": "cpu"},
        ),
    ],
)
def test_short_flags_set_their_settings(arguments, expected):
    assert parse_options(arguments) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--loss.nwd", {"loss.nwd": True}),
        ("--loss.nwd true", {"loss.nwd": True}),
        ("--loss.nwd false", {"loss.nwd": False}),
        ("--loss.nwd=false", {"loss.nwd": False}),
        ("--loss.nwd --train.patience null", {"loss.nwd": True, "train.patience": None}),
        ("--model.attention none", {"model.attention": "none"}),
        ("--train.learning-rate=1e-3", {"train.learning_rate": 0.001}),
        ("--train.weights=[a]=b.safetensors", {"train.weights": "[a]=b.safetensors"}),
        ("--augment.transforms {}", {"augment.transforms": {}}),
        ('--augment.transforms {"Blur":0.5}', {"augment.transforms": {"Blur": 0.5}}),
        ("--epochs 3 --train.epochs=3", {"train.epochs": 3}),
    ],
)
def test_override_forms_give_expected_values(flags, expected):
    overrides = parse_options(f"info {flags} -- config")
    experiment = psyolo.override(psyolo.Experiment(), overrides)
    assert {name: value for name, value, _ in iterate_fields(experiment) if name in overrides} == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--epochs 3 --train.epochs=4", "--epochs 3 conflicts with --train.epochs 4"),
        ("--train.seed 1 --train.seed 2", "--train.seed 1 conflicts with --train.seed 2"),
        ("--loss.nwd true --loss.nwd false", "--loss.nwd true conflicts with --loss.nwd false"),
        ("--loss.nwd --loss.nwd false", "--loss.nwd specified multiple times"),
    ],
)
def test_conflicting_values_of_one_setting_are_rejected(flags, expected):
    assert expected in get_cli_error("info", "yolo11-n", *flags.split())


def test_list_options_accumulate_over_repeats():
    options = parse_options("reproduce study --seeds 0 1 --rows [a] null --seeds=2 --rows b=c")
    assert options == {"seeds": (0, 1, 2), "rows": ("[a]", "null", "b=c")}


def test_arguments_after_double_dash_are_positional():
    assert "export at --name." in get_cli_error("info", "--", "--name")
    assert app.parse_args(["predict", "--", "-w", "--a.jpg", "[b].jpg"])[1].args == (
        "-w",
        ["--a.jpg", "[b].jpg"],
    )


@pytest.mark.parametrize("config", [psyolo.Experiment(), InferenceConfig()])
def test_every_setting_has_help(config):
    assert [name for name, _, field_info in iterate_fields(config) if not field_info.description] == []


@pytest.mark.parametrize(
    ("command", "patterns"),
    [
        (
            "train",
            [r"Training settings.*--epochs [^[]*\[default: 300\].*Model settings.*Loss settings"],
        ),
        ("eval", [r"--min-score --conf [^[]*\[default: 0.001\]", r"--device [^[]*\[default: auto\]"]),
        ("predict", [r"--min-score --conf [^[]*\[default: auto\]", r"--save [^[]*\[default: pictures\]"]),
    ],
)
def test_help_shows_defaults_in_groups(capsys, command, patterns):
    run_cli(command, "--help")
    text = " ".join(re.sub(r"[│|]", " ", capsys.readouterr().out).split())
    assert [pattern for pattern in patterns if not re.search(pattern, text)] == []
