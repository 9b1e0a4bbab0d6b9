"""Generate docs/reference.md from the CLI's help, the config classes and the Python API's docstrings."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

import psyolo
from psyolo.cli.commands import app
from psyolo.cli.options import SHORT_FLAGS
from psyolo.config.presets import RECIPES
from psyolo.inference.config import PREDICTION_DEFAULTS, InferenceConfig
from psyolo.inference.predictor import Predictor
from psyolo.inference.results import FrameDetections
from psyolo.utils.config import config_to_dict, format_flag, format_value, iterate_fields

REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """\
# Reference

Generated from the code by `make docs`: edit the docstrings, not this page.

[Commands](#commands) · [Experiment settings](#experiment-settings) ·
[Inference settings](#inference-settings) · [Python API](#python-api)"""


def format_table(headers: list[str], rows: list[list[str]]) -> str:
    """Return a Markdown table without padding, so that a changed cell changes one line."""
    lines = [headers, ["---"] * len(headers), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def format_setting(name: str, default: Any, field_info: FieldInfo, variant: dict[str, Any]) -> list[str]:
    """Return the table row of setting `name`. Its value in `variant` is shown if it is not the `default`."""
    flags = ", ".join(f"`{flag}`" for flag in (format_flag(name), SHORT_FLAGS.get(name)) if flag)
    variant_value = variant.get(name, default)
    description = f"{field_info.description}."
    if get_origin(field_info.annotation) is Literal:
        description += f" One of {', '.join(f'`{choice}`' for choice in get_args(field_info.annotation))}."
    variant_cell = "" if variant_value == default else f"`{format_value(variant_value)}`"
    return [f"`{name}`", flags, f"`{format_value(default)}`", variant_cell, description]


def format_commands() -> list[str]:
    rows = [
        [f"`psyolo {name}`", inspect.getdoc(app[name].default_command).splitlines()[0]]
        for name in app
        if not name.startswith("-")
    ]
    note = "`psyolo COMMAND --help` lists a command's arguments and options, with their defaults."
    return ["## Commands", note, format_table(["Command", "Purpose"], rows)]


def format_settings() -> list[str]:
    blocks = [
        "## Experiment settings",
        "Defaults are those of `yolo11-n` under the paper's recipe; the `fast` column has that recipe's "
        "changes.\n`psyolo info CONFIG` prints any config's values. See [Overrides](training.md#overrides).",
    ]
    for section_name, section in vars(psyolo.Experiment()).items():
        rows = [
            format_setting(*field, RECIPES["fast"]) for field in iterate_fields(section, f"{section_name}.")
        ]
        table = format_table(["Setting", "Flags", "Default", "`fast`", "Description"], rows)
        blocks += [f"### `{section_name}`", table]
    prediction_values = config_to_dict(PREDICTION_DEFAULTS)
    rows = [format_setting(*field, prediction_values) for field in iterate_fields(InferenceConfig())]
    return [
        *blocks,
        "## Inference settings",
        "Options of `eval` and `predict`, and keywords of `psyolo.evaluate`, `psyolo.predict` and "
        "`psyolo.load`.\nThe `predict` column has the values that differ in `predict` and `load`.",
        format_table(["Setting", "Flags", "Default", "`predict`", "Description"], rows),
    ]


def format_signature(name: str, member: Any) -> str:
    """Return the call signature of `member` without type annotations, or the fields of a dataclass."""
    if dataclasses.is_dataclass(member):
        return f"{name}({', '.join(field.name for field in dataclasses.fields(member))})"
    if inspect.isclass(member):
        return f"class {name}"
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]
    return name + str(inspect.Signature(parameters))


def format_api() -> list[str]:
    members = {f"psyolo.{name}": getattr(psyolo, name) for name in psyolo.__all__} | {
        "psyolo.Study.grid": psyolo.Study.grid,
        "psyolo.Study.variants": psyolo.Study.variants,
    }
    members = dict(sorted(members.items(), key=lambda item: item[0].lower())) | {
        "Predictor.__call__": Predictor.__call__,
        "Predictor.stream": Predictor.stream,
        "FrameDetections": FrameDetections,
    }
    blocks = [
        "## Python API",
        "Invalid input raises `psyolo.UserError`. Messages go to the `psyolo` logger, which has no handler:\n"
        "call `logging.basicConfig(level=logging.INFO)` to see them. `psyolo.load` returns a `Predictor`.\n"
        "[Custom components](extending.md#custom-components) has the contracts of `register_*`.",
    ]
    for name, member in members.items():
        text = f"{format_signature(name, member)}\n\n{inspect.getdoc(member)}"
        blocks += [f"### `{name}`", f"```text\n{text}\n```"]
    return blocks


def generate_reference() -> str:
    """Return the contents of docs/reference.md."""
    return "\n\n".join([INTRODUCTION, *format_commands(), *format_settings(), *format_api()]) + "\n"


if __name__ == "__main__":
    REFERENCE_PATH.write_text(generate_reference(), encoding="utf-8")
