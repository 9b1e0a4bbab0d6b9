"""Classification of a MODEL argument: a config, weights, an export, a run directory or detections."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from psyolo.backends.base import find_export_paths, read_export_metadata
from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.checkpoint.weights import ModelMetadata, Weights
from psyolo.config.experiment import Experiment
from psyolo.config.loader import parse_config_spec, resolve_config
from psyolo.config.presets import CONFIGS
from psyolo.data.formats.base import DatasetReader
from psyolo.errors import UserError
from psyolo.pretrained import format_spelling_hint, resolve_weights_path
from psyolo.utils.file_io import index_files_by_stem


@dataclass(frozen=True)
class ConfigSource:
    """A registered config, or one from a Python file."""

    name: str
    experiment: Experiment


@dataclass(frozen=True)
class FileSource:
    """The base class of the sources that are stored at a path."""

    path: Path
    name: str = field(default="", compare=False, kw_only=True)  # the argument, for display


class WeightsSource(FileSource):
    """A weights file, which may be that of a pretrained model."""


class ExportSource(FileSource):
    """The .onnx or .xml file of an export."""


class DetectionsSource(FileSource):
    """A results file, or a directory with one text file per image."""


@dataclass(frozen=True)
class RunSource(FileSource):
    """The best or last weights file of a training run."""

    run_directory: RunDirectory = field(compare=False)


ModelSource = ConfigSource | FileSource
PREDICTOR_SOURCE_TYPES = (ExportSource, RunSource, WeightsSource)  # those that build_predictor accepts
SUMMARY_SOURCE_TYPES = (ConfigSource, RunSource, WeightsSource, ExportSource)  # and load_model_summary
_TYPE_NAMES = {
    ConfigSource: "config",
    RunSource: "run directory",
    WeightsSource: "weights file",
    ExportSource: "export",
    DetectionsSource: "detections file",
}


def resolve_model_source[Source: ModelSource](
    argument: str | Path, allowed_types: Sequence[type[Source]], *, use_last: bool = False
) -> Source:
    """Classify `argument` as one of `allowed_types`, or raise a UserError that says what was expected.

    A run directory resolves to its best weights, or with `use_last` to its last. If a directory is both a
    run and an export, the earlier of the two in `allowed_types` applies. A config's Python file is executed.
    """
    source = _classify_argument(str(argument), allowed_types, use_last)
    if source is not None and type(source) in allowed_types:
        return cast(Source, source)
    *others, last = (name for source_type, name in _TYPE_NAMES.items() if source_type in allowed_types)
    expected = f"{', '.join(others)} or {last}" if others else last
    if source is not None:
        raise UserError(f"Cannot use the {_TYPE_NAMES[type(source)]} {argument} here. Expected: {expected}.")
    hint = format_spelling_hint(argument, CONFIGS.factories if ConfigSource in allowed_types else ())
    raise UserError(f"There is no {expected} at {argument}.{hint}")


def read_metadata(source: FileSource) -> ModelMetadata:
    """Read the metadata of weights, a run's weights or an export."""
    if isinstance(source, ExportSource):
        return read_export_metadata(source.path).model
    return Weights.read(source.path).metadata


def _classify_argument(argument: str, allowed_types: Sequence[type], use_last: bool) -> ModelSource | None:
    path = resolve_weights_path(argument)
    is_config_name = argument in CONFIGS.factories and not path.is_file()
    if ConfigSource in allowed_types and (is_config_name or parse_config_spec(argument)[0]):
        return ConfigSource(*resolve_config(argument))

    run = RunDirectory(path if path.is_dir() else path.parent)
    export_paths = find_export_paths(path)
    prefers_run = next(filter((RunSource, ExportSource).__contains__, allowed_types), None) is RunSource
    is_run = path.is_dir() and (run.config_path.exists() or run.best_path.exists())
    if is_run and (prefers_run or not export_paths):
        path = run.last_path if use_last else run.best_path
        if not path.exists():
            raise UserError(f"{run.path} has no {path.name} yet. Resume its training first.")
    elif len(export_paths) > 1:
        raise UserError(f"{path} contains several exports. Pass {' or '.join(map(str, export_paths))}.")
    elif export_paths:
        return ExportSource(export_paths[0], name=argument)

    if not path.exists() or path.is_dir():
        is_detections = DetectionsSource in allowed_types and index_files_by_stem(path, {".txt"})
        return DetectionsSource(path, name=argument) if is_detections else None
    if RunSource in allowed_types and path in (run.best_path, run.last_path) and run.config_path.exists():
        return RunSource(path, run, name=argument)
    if DetectionsSource in allowed_types and path.suffix.lower() != ".safetensors":
        return DetectionsSource(path, name=argument)
    return WeightsSource(path, name=argument)


def select_default_split(dataset: DatasetReader, sources: Iterable[ModelSource]) -> str:
    """Return the split to score `sources` on, if none is named.

    That is all of a dataset without splits, unless a run in `sources` held its val images out of it.
    """
    runs = [source.run_directory for source in sources if isinstance(source, RunSource)]
    val_names = {name for run in runs for name in run.read_config().get("generated_val") or ()}
    if dataset.default_split == "default" and val_names:
        names = dataset.read_split("default", require_images=False).list_image_names()
        return "default" if val_names.isdisjoint(names) else "val"
    return dataset.default_split
