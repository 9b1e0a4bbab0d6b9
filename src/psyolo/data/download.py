"""Download, extraction and verification of VisDrone2019-DET."""

import io
import logging
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path
from typing import Any

from psyolo.data.formats.discovery import read_split
from psyolo.data.formats.visdrone import DIRECTORY_PREFIX
from psyolo.errors import UserError

log = logging.getLogger(__name__)

DEFAULT_MIRROR = "https://github.com/ultralytics/assets/releases/download/v0.0.0"
# The authors publish no checksums, so a split is verified by its counts of images and objects. The counts
# exclude train's one empty and four duplicate boxes, which the reader drops.
SPLIT_COUNTS = {"train": (6471, 343_200), "val": (548, 38_759), "test-dev": (1610, 75_102)}
MAX_ARCHIVE_BYTES = 4_000_000_000  # compressed or extracted; the largest archive has 1.5 GB
_TIMEOUT_SECONDS = 60


def download_split(dataset_root: Path, name: str, mirror: str) -> None:
    """Download the split `name` from the base URL `mirror` into `dataset_root`, or verify an existing copy.

    The split's directory is renamed into place only after verification, so it is never incomplete.
    """
    directory = dataset_root / f"{DIRECTORY_PREFIX}{name}"
    if directory.exists():
        _verify_split(dataset_root, name, f"{directory} already exists, but", "Move it to download it again.")
    else:
        dataset_root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=dataset_root, prefix=".download-") as staging_root:
            url, archive_path = f"{mirror.rstrip('/')}/{directory.name}.zip", Path(staging_root, "data.zip")
            _download_file(url, archive_path)
            _extract_archive(archive_path, Path(staging_root, directory.name), url)
            _verify_split(Path(staging_root), name, url, "Try another `mirror`.")
            Path(staging_root, directory.name).rename(directory)
    log.info(f"{directory}: {SPLIT_COUNTS[name][0]:,} images, verified")


class _SizeLimitedWriter(io.BufferedWriter):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MAX_ARCHIVE_BYTES:
            raise ValueError(f"the response exceeds {MAX_ARCHIVE_BYTES:,} bytes")
        return super().write(data)


def _download_file(url: str, path: Path) -> None:
    import pooch

    log.info(f"Downloading {url}")
    # Without a known hash, pooch.retrieve would only add a log message that asks the user to pass one.
    download = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 20, timeout=_TIMEOUT_SECONDS)
    try:
        with _SizeLimitedWriter(io.FileIO(path, "w")) as file:
            download(url, file, None)
    except (OSError, ValueError) as error:  # the exceptions of requests derive from OSError
        raise UserError(f"Cannot download {url}: {error}. Try again, or pass another `mirror`.") from None


def _extract_archive(archive_path: Path, output_directory: Path, url: str) -> None:
    """Extract the files in `images` and `annotations`, with or without an enclosing directory."""
    try:
        with zipfile.ZipFile(archive_path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_ARCHIVE_BYTES:
                raise UserError(f"{url} exceeds {MAX_ARCHIVE_BYTES:,} bytes when extracted.")
            output_directory.mkdir()
            for member in archive.infolist():
                path = Path(member.filename)
                if path.parent.name in ("images", "annotations") and path.suffix and not member.is_dir():
                    output_path = output_directory / path.parent.name / path.name
                    output_path.parent.mkdir(exist_ok=True)
                    with archive.open(member) as source, output_path.open("wb") as file:
                        shutil.copyfileobj(source, file)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise UserError(f"{url} is corrupt ({error}). Download it again.") from None


def _verify_split(dataset_root: Path, name: str, message_prefix: str, hint: str) -> None:
    try:
        split = read_split(dataset_root, name)
    except UserError as error:
        raise UserError(f"{message_prefix} is not VisDrone's {name} split: {error} {hint}") from None
    image_count, object_count = SPLIT_COUNTS[name]
    if (len(split), len(split.boxes)) != (image_count, object_count):
        raise UserError(
            f"{message_prefix} has {len(split):,} images and {len(split.boxes):,} objects. "
            f"Expected {image_count:,} and {object_count:,}. {hint}"
        )
