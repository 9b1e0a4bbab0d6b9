"""Helpers of the scripts that write the fixtures in this directory. They work with any psyolo version."""

import contextlib
import csv
import json
import os
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

_MAX_UNCHANGED_SIZE = 64  # the box layers' biases, without which no box would match an object


def repeat_first_values(tensor, period):
    if tensor.numel() <= _MAX_UNCHANGED_SIZE:
        return tensor
    return tensor.flatten()[torch.arange(tensor.numel()) % period].view(tensor.shape)


def replace_tensors(path, tensors):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    save_file(tensors, path, metadata)


def make_compressible(path, period):
    """Make each tensor repeat its first `period` values, so that 40 MB compress to a few hundred kB."""
    tensors = {name: repeat_first_values(tensor, period) for name, tensor in load_file(path).items()}
    replace_tensors(path, tensors)


def read_losses(run_directory):
    """Return the loss columns of results.csv, as one dict per epoch."""
    rows = csv.DictReader(Path(run_directory, "results.csv").read_text().splitlines())
    return [{name: float(value) for name, value in row.items() if name.startswith("loss/")} for row in rows]


def remove_owner(entry):
    return entry.replace(uid=0, gid=0, uname="", gname="", deep=False)


class ArchiveWriter:
    def __init__(self, archive):
        self.archive = archive

    def add_paths(self, *paths):
        """Add files and directories, without their owner and with relative paths inside JSON files."""
        for path in Path().rglob("*.json"):
            path.write_text(path.read_text().replace(f"{Path.cwd()}{os.sep}", ""))
        for path in paths:
            self.archive.add(path, filter=remove_owner)

    def add_expected_values(self, expected):
        Path("expected.json").write_text(json.dumps(expected, indent=1))
        self.add_paths("expected.json")


@contextlib.contextmanager
def create_archive(name):
    """Yield a writer of the new file NAME.tar.xz, with a temporary directory as the working directory."""
    path = Path(__file__).resolve().with_name(f"{name}.tar.xz")
    with (
        tarfile.open(path, "x:xz") as archive,
        tempfile.TemporaryDirectory() as temporary_directory,
        contextlib.chdir(temporary_directory),
    ):
        yield ArchiveWriter(archive)
