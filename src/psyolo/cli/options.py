"""Annotated types for the options that several commands share, including the dotted config overrides."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict, Unpack, get_args, get_origin

from cyclopts import Group, Parameter, Token
from pydantic import SkipValidation

from psyolo.api.overrides import BENCH_SETTINGS, CHECK_SETTINGS
from psyolo.config.experiment import Experiment
from psyolo.errors import UserError
from psyolo.inference.config import PREDICTION_DEFAULTS, InferenceConfig
from psyolo.pretrained import list_pretrained
from psyolo.utils.config import format_flag, format_value, iterate_fields

SHORT_FLAGS = {
    "train.epochs": "--epochs",
    "train.batch_size": "--batch",
    "train.image_size": "--imgsz",
    "train.learning_rate": "--lr",
    "train.device": "--device",
    "train.seed": "--seed",
    "batch_size": "--batch",
    "image_size": "--imgsz",
    "min_score": "--conf",
    "nms_iou": "--iou",
}
PRETRAINED_HELP = f"a pretrained model ({', '.join(list_pretrained())})"
_DEFAULTS_NOTE = "A config replaces some of these defaults: `psyolo info CONFIG` prints its values."
# Keyed by the prefix of a setting's dotted name. InferenceConfig's names have none.
_SETTING_GROUPS = {
    "": Group.create_ordered("Inference settings"),
    "train": Group.create_ordered("Training settings", help=_DEFAULTS_NOTE),
    "model": Group.create_ordered("Model settings", help=_DEFAULTS_NOTE),
    "loss": Group.create_ordered("Loss settings", help=_DEFAULTS_NOTE),
    "augment": Group.create_ordered("Augmentation settings", help=_DEFAULTS_NOTE),
}


def _convert_setting(hint: Any, tokens: Sequence[Token]) -> Any:
    """Return the text given for one setting, or None for `null`. The config validates and converts it."""
    first, *repeats = tokens
    for token in repeats:
        if token.value != first.value:
            raise UserError(
                f"{first.keyword} {first.value} conflicts with {token.keyword} {token.value}. Pass only one."
            )
    return None if first.value == "null" else first.value


def _convert_json_setting(hint: Any, tokens: Sequence[Token]) -> Any:
    return json.loads(_convert_setting(hint, tokens) or "null")


def _make_overrides_type(config: object, shown_pattern: str = ".*", /, **fields: Any) -> Any:
    """Return the annotation for `**overrides` that declares one option per setting of `config`.

    The command receives only the settings that were given, by dotted name, as `psyolo.override` expects.
    The help lists those whose names match the regex `shown_pattern`. `fields` declares further options.
    """
    for name, default, field_info in iterate_fields(config):
        is_switch, annotation = isinstance(default, bool), field_info.annotation
        is_json = any(get_origin(member) in (dict, tuple) for member in (annotation, *get_args(annotation)))
        parameter = Parameter(
            name=format_flag(name),
            alias=SHORT_FLAGS.get(name),
            converter=_convert_json_setting
            if is_json or isinstance(default, dict | tuple)
            else _convert_setting,
            group=_SETTING_GROUPS[name.rpartition(".")[0]],
            help=field_info.description,
            metavar="[true|false]" if is_switch else "VALUE",
            show=bool(re.fullmatch(shown_pattern, name)),
            show_default=format_value(default),
            consume_multiple=False,
            allow_repeating=None,
        )
        # A list collects every occurrence for the converter; a union with bool makes the value optional.
        fields[name] = Annotated[bool | list[str] if is_switch else list[str], SkipValidation, parameter]
    return Unpack[TypedDict("Overrides", fields, total=False)]  # type: ignore[operator]


def _validate_output_file(hint: Any, path: Path | None) -> None:
    if path is not None and path.is_dir():
        raise ValueError("It is a directory; expected a file path.")


OutputFile = Annotated[Path | None, Parameter(validator=_validate_output_file, metavar="FILE")]
JsonFile = Annotated[OutputFile, Parameter(help="Also write the report to this JSON file.")]
Directory = Annotated[Path | None, Parameter(metavar="DIR")]
DATASET = Parameter(help="A dataset in any supported format: its directory, data.yaml or annotation file.")
ComponentsFile = Annotated[
    Path | None, Parameter(help="The Python file that defines the model's custom components.", metavar="FILE")
]
Device = Annotated[str, Parameter(help="The device: auto, cpu, cuda, cuda:N or mps.", show_default="auto")]
Split = Annotated[str | None, Parameter(help="train, val, test or test-dev.", show_default="val")]
UseLast = Annotated[bool, Parameter(help="Score each run's last weights instead of its best on val.")]
Resamples = Annotated[int, Parameter(help="The number of bootstrap resamples of the images.")]
Names = Annotated[tuple[str, ...], Parameter(show_default=False)]
WEIGHTS = Parameter(help=f"Weights, a run directory, an export or {PRETRAINED_HELP}.")
Weather = Annotated[str, Parameter(help="Add simulated rain, fog or snow to the images.")]

ExperimentOverrides: Any = _make_overrides_type(Experiment())
CheckOverrides: Any = _make_overrides_type(Experiment(), CHECK_SETTINGS)
BenchOverrides: Any = _make_overrides_type(Experiment(), BENCH_SETTINGS)
PruneOverrides: Any = _make_overrides_type(Experiment(), r"(?!model\.|train\.(weights|prune_ratio)).*")
_MODEL_OPTIONS = {"config": ComponentsFile, "device": Device}
EvaluationOptions: Any = _make_overrides_type(InferenceConfig(), weather=Weather, **_MODEL_OPTIONS)
_CLASSES = Annotated[list[str], Parameter(help="Keep only the classes with these names.", metavar="NAME")]
PredictionOptions: Any = _make_overrides_type(PREDICTION_DEFAULTS, classes=_CLASSES, **_MODEL_OPTIONS)
