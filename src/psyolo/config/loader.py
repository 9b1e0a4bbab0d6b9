"""Resolution of a config specifier (NAME, FILE.py or FILE.py:NAME) to an Experiment."""

import hashlib
import importlib.machinery
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import pydantic

from psyolo.config.experiment import Experiment
from psyolo.config.presets import CONFIGS
from psyolo.errors import UserError, format_error, format_suggestion
from psyolo.pretrained import list_pretrained
from psyolo.utils.config import format_validation_error
from psyolo.utils.imports import disable_telemetry

USER_MODULES: dict[str, Path] = {}  # the absolute path of each file that was loaded, by module name


def get_config(spec: str | Path) -> Experiment:
    """Return the Experiment that `spec` names: a registered NAME, FILE.py, or FILE.py:NAME.

    A file is executed. Without NAME, it must register exactly one config.
    """
    return resolve_config(spec)[1]


def resolve_config(spec: str | Path) -> tuple[str, Experiment]:
    """Return the name of the config along with the result of `get_config(spec)`."""
    path, name = parse_config_spec(spec)
    if path is None:
        if name in list_pretrained() and name not in CONFIGS.factories:
            raise UserError(f"{name} is a pretrained model. To fine-tune it, pass it to `train`.")
        return name, CONFIGS[name]()

    previous_factories = dict(CONFIGS.factories)
    load_user_module(path)
    names = [key for key, factory in CONFIGS.factories.items() if previous_factories.get(key) is not factory]
    if not name and len(names) == 1:
        [name] = names
    elif not name and not names:
        raise UserError(f"{path} defines no config. Decorate a function with @psyolo.register_config(NAME).")
    elif not name:
        raise UserError(f"{path} defines {', '.join(names)}. Choose one, as in {path}:{names[0]}.")
    elif name not in CONFIGS.factories:
        suggestion = format_suggestion(name, names or CONFIGS.factories)
        raise UserError(f"{path} has no config '{name}'. {suggestion}")
    with _report_error_location(path):
        experiment = CONFIGS[name]()
    if not isinstance(experiment, Experiment):
        raise UserError(f"The config '{name}' in {path} must return a psyolo.Experiment.")
    return name, experiment


def parse_config_spec(spec: str | Path) -> tuple[Path | None, str]:
    """Split NAME, FILE.py or FILE.py:NAME into the file (None if absent) and the name (empty if absent)."""
    stem, extension, remainder = str(spec).rpartition(".py")
    if not extension or remainder[:1] not in ("", ":"):
        return None, str(spec)
    return Path(f"{stem}.py"), remainder.removeprefix(":")


def load_user_module(path: Path) -> ModuleType:
    """Execute the Python file at `path`, which registers its configs and components, and return the module.

    Any exception is raised as a UserError with the file and line.
    """
    if not path.is_file():
        raise UserError(f"There is no Python file at {path}.")
    disable_telemetry()  # the file may import albumentations
    absolute_path = path.resolve()
    if (directory := str(absolute_path.parent)) not in sys.path:
        sys.path.append(directory)  # for sibling modules, and for spawned loader workers that import the file
    spec = importlib.machinery.ModuleSpec(_choose_module_name(absolute_path), None, origin=str(absolute_path))
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    module.__file__ = spec.origin
    with _report_error_location(path):
        # An import would use cached bytecode, which misses an edit of equal size within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    USER_MODULES[spec.name] = absolute_path
    return module


def _choose_module_name(path: Path) -> str:
    """Return the file's stem if importing that name finds `path`, otherwise a unique name."""
    spec = None if "." in path.stem or path.stem == "__main__" else importlib.util.find_spec(path.stem)
    if spec and spec.origin and Path(spec.origin).resolve() == path:
        return path.stem
    return f"psyolo_config_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


@contextmanager
def _report_error_location(path: Path) -> Iterator[None]:
    """Convert an exception to a UserError that names the innermost line of `path` in its traceback."""
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if Path(frame.filename).resolve() == path.resolve()]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else str(path)
        if isinstance(error, pydantic.ValidationError):
            raise UserError(f"{location}: {format_validation_error(error)}") from None
        raise UserError(f"{location}: {format_error(error)}") from error
