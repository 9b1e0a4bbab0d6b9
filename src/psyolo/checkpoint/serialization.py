"""Safetensors files with versioned JSON metadata. Reading one executes no code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors

from psyolo.checkpoint.migrations import FORMAT_VERSION, migrate_metadata, migrate_tensor_names
from psyolo.errors import UserError
from psyolo.utils.file_io import match_file_start, write_atomic

if TYPE_CHECKING:
    from torch import Tensor

METADATA_KEY = "psyolo"  # in safetensors headers and in exports
# The start of what torch.save writes: a ZIP file whose first entry is data.pkl, or a pickled magic number.
_TORCH_SAVE_PATTERN = rb"PK\x03\x04.{26,300}data\.pkl|\x80\x02\x8a\x0al\xfc\x9c"


def write_tensors(path: Path, kind: str, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
    """Atomically write `tensors` and JSON-serializable `metadata`, tagged with `kind`, such as "weights"."""
    from safetensors.torch import save  # imports torch

    # safetensors rejects tensors that share memory, as tied weights do.
    copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
    header = json.dumps({"kind": kind, "format_version": FORMAT_VERSION, **metadata})
    write_atomic(path, save(copies, {METADATA_KEY: header}))


def read_tensors(path: Path, kind: str, neck: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the metadata of a file of this `kind`, migrated to the current format.

    `neck` is the `model.neck` that selects the tensor name migration, for a file that does not record it.
    """
    if not path.is_file():
        raise UserError(f"There is no {kind} file at {path}.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = json.loads(file.metadata()[METADATA_KEY])
            actual_kind, version = metadata["kind"], int(metadata["format_version"])
            neck = neck or metadata.get("model", {}).get("neck", "")
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (safetensors.SafetensorError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
        if match_file_start(path, _TORCH_SAVE_PATTERN):
            raise UserError(
                f"{path} is a PyTorch pickle, such as an Ultralytics .pt file. psyolo loads only its own "
                ".safetensors files, because unpickling can run code. Convert it with `psyolo import`, or "
                "score another detector by passing its results as `detections` to eval."
            ) from None
        raise UserError(f"{path} is not a psyolo {kind} file, or it is corrupt.") from None
    if actual_kind != kind:
        raise UserError(f"{path} contains {actual_kind}, not {kind}.")
    return migrate_tensor_names(tensors, version, neck), migrate_metadata(metadata, path)
