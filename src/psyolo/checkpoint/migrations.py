"""Migration of saved metadata and tensor names to the current format. No other module knows an old key."""

import copy
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from psyolo.errors import UserError

FORMAT_VERSION = 3  # of weights, exports, resume state and run directories

Metadata = dict[str, Any]

_FORMAT_3_SETTINGS = {
    "train.optimiser": "train.optimizer",
    "train.first_boxes": "train.box_init",
    "train.hold_share": "train.lr_hold_fraction",
    "train.final_rate_share": "train.final_lr_factor",
    "train.decay_every": "train.lr_update_interval",
    "train.muon_rate": "train.muon_lr",
    "train.warmup_bias_rate": "train.warmup_bias_lr",
    "loss.score_power": "loss.assigner_alpha",
    "loss.overlap_power": "loss.assigner_beta",
    "loss.min_side": "loss.assigner_min_size",
}
_FORMAT_3_COMPILE_MODES = {"replay": "cuda-graphs", "graphs": "inductor-cuda-graphs"}
_FORMAT_3_STATE_PREFIXES = {"network": "model", "average": "ema"}
# The plus presets changed these in format 3.
_FORMAT_2_PLUS_SETTINGS = {
    "model.stage_widths": [64, 128, 256, 384],
    "model.stage_depths": [0, 2, 3, 1],
    "model.neck_depths": [1, 0, 0],
    "model.level_count": 2,
}
# The pretrained files gained thresholds in format 3, with the same tensors.
_FORMAT_3_PRETRAINED_DIGESTS = {
    "9a9e48c23bb5c7be": "cd6b8fda20de222d",
    "eaf2d0144785fd7d": "3dff31a608a7b57a",
}
_FUSION_NECKS = ("bifpn", "bifpn-prose")
# A resume state prefixes each name with a role, such as `gradient.`. A custom head may have its own `neck`.
_FUSION_WEIGHTS_PATTERN = re.compile(r"^(?!head\.)((?:\w+\.)?neck\.\w+)\.shares$")
_PLUS_BLOCK_PATTERN = re.compile(r"^(?!head\.)((?:\w+\.)?neck\.n3)\.")  # one block became a sequence


def migrate_metadata(metadata: Mapping[str, Any], path: Path) -> Metadata:
    """Return a copy of the metadata of weights, an export, a resume state or config.json in FORMAT_VERSION.

    Raises UserError if the file at `path` has a newer format, or metadata of the wrong structure.
    """
    try:
        migrated = copy.deepcopy(dict(metadata))
        version = int(migrated["format_version"])
        if version > FORMAT_VERSION:
            raise UserError(f"{path} has format version {version}, which needs a newer psyolo.")
        for source_version in range(version, FORMAT_VERSION):
            _MIGRATIONS[source_version](migrated)
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise UserError(f"The metadata in {path} is corrupt: {error!r}") from None
    return migrated | {"format_version": FORMAT_VERSION}


def migrate_tensor_names[Value](tensors: Mapping[str, Value], version: int, neck: str) -> dict[str, Value]:
    """Rename the tensors of weights or a resume state saved in format `version`.

    `neck` is the saved `model.neck`. The tensors of a custom neck keep their names.
    """

    def migrate_name(name: str) -> str:
        if neck in _FUSION_NECKS:
            name = _FUSION_WEIGHTS_PATTERN.sub(r"\1.fusion_weights", name)
        if neck == "plus":
            name = _PLUS_BLOCK_PATTERN.sub(r"\1.0.", name)
        prefix, separator, suffix = name.partition(".")
        return _FORMAT_3_STATE_PREFIXES.get(prefix, prefix) + separator + suffix

    return {migrate_name(name) if version < 3 else name: tensor for name, tensor in tensors.items()}


def _migrate_format_1(metadata: Metadata) -> None:
    if metadata.get("kind") == "weights":
        metadata["preprocessing"] = {"levels": None}


def _migrate_format_2(metadata: Metadata) -> None:
    _rename_key(metadata.get("preprocessing", {}), "levels", "intensity_range")
    for owner in (metadata, metadata.get("training", {})):
        experiment = owner.get("experiment", {})
        for old_name, new_name in _FORMAT_3_SETTINGS.items():
            section, old_key = old_name.split(".")
            _rename_key(experiment.get(section, {}), old_key, new_name.split(".")[1])
            _rename_key(owner.get("overrides", {}), old_name, new_name)
        _rename_compile_mode(experiment.get("train", {}), "compile")
    _rename_compile_mode(metadata.get("overrides", {}), "train.compile")
    for record in (metadata, *metadata.get("resumed", ())):
        resolved = record.get("resolved") or {}
        _rename_key(resolved, "levels", "intensity_range")
        _rename_key(resolved, "first_boxes", "box_init")
        _rename_compile_mode(resolved, "compile")
        if resolved:
            resolved["loader"] = "host"
        _rename_key(inputs := record.get("inputs") or {}, "own_parts", "custom_code")
        if inputs.get("weights") in _FORMAT_3_PRETRAINED_DIGESTS:
            inputs["weights"] = _FORMAT_3_PRETRAINED_DIGESTS[inputs["weights"]]
    if "overrides" in metadata:
        _pin_format_2_presets(metadata)


def _pin_format_2_presets(run_config: Metadata) -> None:
    """Keep a run resumable from a config file, and reusable by a study, although its preset has changed."""
    model, train = (run_config["experiment"].get(section, {}) for section in ("model", "train"))
    if "plus" in (model.get("family"), model.get("neck")):
        run_config["overrides"] |= _FORMAT_2_PLUS_SETTINGS
    if train.get("nominal_batch_size") == 24:  # the fast recipe's fixed batch size
        names = ("batch_size", "nominal_batch_size")
        run_config["auto_settings"] = [f"train.{name}" for name in names if train[name] == 24]


def _rename_key(values: Metadata, old_key: str, new_key: str) -> None:
    """Rename in place and keep the key order, which is part of the hash by which a study finds its runs."""
    for key in list(values):
        values[new_key if key == old_key else key] = values.pop(key)


def _rename_compile_mode(values: Metadata, key: str) -> None:
    if values.get(key) in _FORMAT_3_COMPILE_MODES:
        values[key] = _FORMAT_3_COMPILE_MODES[values[key]]


_MIGRATIONS: dict[int, Callable[[Metadata], None]] = {1: _migrate_format_1, 2: _migrate_format_2}
