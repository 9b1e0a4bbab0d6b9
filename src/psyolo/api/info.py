"""The `info` command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psyolo.config.loader import load_user_module
from psyolo.inference.model_source import SUMMARY_SOURCE_TYPES, resolve_model_source
from psyolo.inference.model_summary import load_model_summary, measure_model


def describe_model(
    argument: str | Path, overrides: Mapping[str, Any], config: str | Path | None = None
) -> dict[str, Any]:
    """Return the name, parameter count, GFLOPs, class names and settings of a model.

    Args:
        argument: A config, a weights file, a run directory, an export or a pretrained model's name.
        overrides: Settings by dotted name. Only a config accepts any.
        config: The Python file that registers the model's custom components, if it has any.
    """
    if config is not None:
        load_user_module(Path(config))
    source = resolve_model_source(argument, SUMMARY_SOURCE_TYPES)
    summary = load_model_summary(source, overrides)
    class_names = list(summary.metadata.class_names)
    return {"name": summary.name, **measure_model(summary), "class_names": class_names, **summary.details}
