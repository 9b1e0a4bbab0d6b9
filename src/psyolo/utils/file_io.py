"""Atomic writes, decoding of text files, directory listing, and output paths."""

import codecs
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from psyolo.errors import UserError


def write_atomic(path: Path, content: bytes | str, *, durable: bool = True) -> None:
    """Replace `path` atomically, so that the old file survives a kill or a full disk.

    `durable` calls fsync before the rename. An OSError is raised as a UserError.
    """
    encoded = content.encode() if isinstance(content, str) else content
    try:
        if path.exists() and not path.is_file():  # a rename would replace a pipe or device with a file
            path.write_bytes(encoded)
        else:
            _replace_file(path.resolve(), encoded, durable)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.") from None


def _replace_file(path: Path, content: bytes, durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically as indented JSON. NaN and infinity raise ValueError."""
    write_atomic(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def check_file_size(path: Path, max_bytes: int) -> None:
    """Raise UserError if the file at `path` is larger than `max_bytes`."""
    if path.stat().st_size > max_bytes:
        raise UserError(f"{path} is over the limit of {max_bytes // 10**6:,} MB for this file type.")


def read_text(path: Path, max_bytes: int = 1_000_000_000) -> str:
    """Read a file with `decode_text` and normalize its line endings. A UserError names the invalid line."""
    check_file_size(path, max_bytes)
    try:
        text = decode_text(path.read_bytes())
    except UnicodeDecodeError as error:
        line_number = len((error.object[: error.start] + b".").splitlines())
        raise UserError(f"{path}, line {line_number}: not UTF-8 text. Save the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def decode_text(content: bytes, errors: str = "strict") -> str:
    """Decode UTF-8, or UTF-16 with a byte order mark, which PowerShell and Excel write."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if is_utf16 else "utf-8-sig", errors)


def read_json(path: Path, max_bytes: int = 1_000_000_000) -> Any:
    """Parse a JSON file of at most `max_bytes`. A UserError names the line of a syntax error."""
    try:
        return json.loads(read_text(path, max_bytes))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise UserError(f"{path} is nested too deeply, or contains a number with too many digits.") from None


def index_files_by_stem(directory: Path, suffixes: set[str]) -> dict[str, Path]:
    """Map stem to path for the non-hidden files in `directory` with one of the lowercase `suffixes`.

    The result is sorted by name, and empty if `directory` does not exist. A repeated stem raises UserError.
    """
    names = sorted(os.listdir(directory)) if directory.is_dir() else []  # noqa: PTH208  (twice as fast)
    names = [name for name in names if _matches_suffixes(name, suffixes)]
    return index_unique_paths((name.rpartition(".")[0], directory / name) for name in names)


def index_unique_paths[Key](pairs: Iterable[tuple[Key, Path]]) -> dict[Key, Path]:
    """Collect (key, path) `pairs` whose key derives from the path's stem. A repeated key raises UserError."""
    paths: dict[Key, Path] = {}
    for key, path in pairs:
        if paths.setdefault(key, path) is not path:
            raise UserError(f"{paths[key]} and {path.name} differ only in suffix. Remove one.")
    return paths


def list_files_recursive(directory: Path, suffixes: set[str]) -> list[Path]:
    """List the non-hidden files under `directory` with one of the lowercase `suffixes`.

    Symbolic links are followed, and each directory is visited once.
    """
    paths, visited = [], set()
    for parent, subdirectories, names in os.walk(directory, onerror=_raise_error, followlinks=True):
        if (real_path := Path(parent).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith((".", "__MACOSX")))
        paths += [Path(parent, name) for name in sorted(names) if _matches_suffixes(name, suffixes)]
    return paths


def _raise_error(error: OSError) -> None:
    raise error  # by default, os.walk treats an unreadable directory as empty


def _matches_suffixes(name: str, suffixes: set[str]) -> bool:
    return not name.startswith(".") and name[name.rfind(".") :].lower() in suffixes


def iterate_run_paths(name: str) -> Iterator[Path]:
    """Yield the default output directories runs/NAME, runs/NAME-2, runs/NAME-3 and so on."""
    for index in itertools.count(1):
        yield Path("runs", f"{name}-{index}" if index > 1 else name)


def replace_surrogates(text: str) -> str:
    """Replace the surrogate escapes of a non-UTF-8 file name, which Matplotlib and OpenCV reject."""
    return text.encode(errors="replace").decode()


def slugify_text(text: str) -> str:
    """Convert `text` to at most 60 lowercase characters that are safe in a file name."""
    return "-".join(re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", text.lower()))[:60] or "unnamed"


def check_output_paths(
    inputs: Iterable[str | Path | None],
    outputs: Iterable[str | Path | None],
    is_own_output: Callable[[Path], bool] = lambda path: False,
) -> None:
    """Raise UserError unless writing the files `outputs` loses nothing. None is skipped.

    An output must differ from `inputs` and from the other outputs. It may exist only as a pipe, a device, or
    a file that `is_own_output` recognizes as an earlier output of the same command.
    """
    used_files = {_identify_file(Path(path)) for path in inputs if path is not None}
    for path in (Path(output) for output in outputs if output is not None):
        if (identity := _identify_file(path)) in used_files:
            raise UserError(f"{path} is also an input or another output. Choose another path.")
        used_files.add(identity)
        if path.is_dir() or (path.is_file() and not is_own_output(path)):
            raise UserError(f"{path} exists and would be overwritten. Remove it, or choose another path.")


def _identify_file(path: Path) -> object:
    """Return a key that is equal for all names of a file, on a case-insensitive file system too."""
    try:
        status = path.stat()
    except OSError:
        return path.resolve()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()  # 0: no inode numbers


def match_file_start(path: Path, pattern: bytes) -> bool:
    """Return whether `path` is a file whose first 64 KiB match the regex `pattern` from their first byte."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return re.match(pattern, file.read(2**16), re.DOTALL) is not None
