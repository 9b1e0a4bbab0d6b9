"""The pretrained weights in this package. Each has a model card with the same stem."""

from collections.abc import Iterable
from pathlib import Path

from psyolo.errors import format_suggestion


def list_pretrained() -> dict[str, Path]:
    """Return the weights path of each pretrained model, by name."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.safetensors"))}


def resolve_weights_path(argument: str | Path) -> Path:
    """Return the path for a path or a pretrained model's name. An existing path takes precedence."""
    path = Path(argument).expanduser()
    return path if path.exists() else list_pretrained().get(str(argument), path)


def format_spelling_hint(argument: str | Path, other_names: Iterable[str] = ()) -> str:
    """Return a sentence that suggests pretrained models or `other_names`, with a leading space.

    The result is empty if `argument` has a directory or a suffix, and so is not a name.
    """
    is_name = str(argument) == Path(argument).stem
    return " " + format_suggestion(str(argument), [*other_names, *list_pretrained()]) if is_name else ""
