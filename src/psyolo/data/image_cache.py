"""A disk cache of decoded and resized images, shared by loader workers and by later runs."""

import contextlib
import hashlib
import io
import logging
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path
from tqdm import tqdm

from psyolo.data.image_io import (
    IntensityRange,
    compute_resized_size,
    decode_image,
    is_tiff_file,
    resize_longest_side,
)
from psyolo.data.split import Split
from psyolo.errors import UserError
from psyolo.utils.device import get_cpu_count
from psyolo.utils.file_io import write_atomic
from psyolo.utils.text import format_count

log = logging.getLogger(__name__)

DEFAULT_LIMIT_GB = 20
_MAX_CONCURRENT_PIXELS = 500_000_000  # bounds the memory of the decoding threads
_CACHE_VERSION = 2  # increment when decoding or resizing changes


class ImageCache:
    """The images of `split` with the longest side resized to `image_size`, each in a file of raw pixels.

    An image smaller than that is stored at its original size, and upscaled on each access. The page cache
    holds the files in memory, once for all processes. An image that exceeds the size limit, or that another
    run evicts, is decoded on each access to the same pixels. `intensity_range` scales images to 8 bits.
    """

    def __init__(self, split: Split, image_size: int, intensity_range: IntensityRange | None = None) -> None:
        self.split, self.image_size, self.intensity_range = split, image_size, intensity_range
        self.directory = user_cache_path("psyolo") / "images"
        sizes = [compute_resized_size(w, h, image_size) for w, h in split.image_sizes.tolist()]
        self.image_sizes = np.array(sizes)  # [images, 2]: width and height after resizing
        self._entry_sizes = np.minimum(self.image_sizes, split.image_sizes)
        keys = map(self._compute_key, split.iterate_image_paths(), self._entry_sizes.max(1).tolist())
        self._entry_paths = np.array([str(self.directory / key) for key in keys])

    def __getitem__(self, index: int) -> np.ndarray:
        """Return the resized image, RGB uint8 [height, width, 3]."""
        return self.read_rows(index, 0, int(self.image_sizes[index, 1]))

    def read_rows(self, index: int, start: int, end: int) -> np.ndarray:
        """Return `self[index][start:end]`. Unless the image is upscaled, the other rows are not read."""
        width, height = self._entry_sizes[index].tolist()
        if max(width, height) < self.image_size:
            return resize_longest_side(self._read_entry(index, 0, height), self.image_size)[start:end]
        return self._read_entry(index, start, end)

    def _read_entry(self, index: int, start: int, end: int) -> np.ndarray:
        width, height = self._entry_sizes[index].tolist()
        pixels = np.empty((min(end, height) - start, width, 3), np.uint8)
        with contextlib.suppress(OSError), io.FileIO(self._entry_paths[index]) as file:
            file.seek(start * pixels.strides[0])
            if file.readinto(pixels.data) == pixels.size:
                return pixels
        return self._decode_entry(index)[start:end]  # the entry is missing or truncated

    def populate_cache(self) -> None:
        """Add the missing images, evicting the least recently used entries to stay under the size limit.

        Images that do not fit are decoded too, so that a corrupt file is reported before training starts.
        """
        try:
            self.directory.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise UserError(
                f"Cannot create {self.directory}: {error.strerror}. Set XDG_CACHE_HOME to a writable path."
            ) from None
        with (
            FileLock(self.directory.with_suffix(".lock")),
            ThreadPoolExecutor(self.count_decoding_threads()) as pool,
        ):
            missing = self._evict_entries()
            if uncached_count := len(missing) - sum(missing.values()):
                log.info(
                    f"The image cache has no space for {format_count(uncached_count, 'image')}, which will "
                    "be decoded on each use. Raise PSYOLO_CACHE_GB, or free some disk space, for more speed."
                )
            results = pool.map(self._add_entry, missing, missing.values())
            list(tqdm(results, "Decoding images", len(missing), leave=False, disable=None, delay=1))
        if not missing and is_tiff_file(self.split.get_image_path(0)):
            self._decode_entry(0)  # logs the selected bands, as a run that fills the cache does

    def count_decoding_threads(self) -> int:
        """Return how many images to decode at once, limited by the available cores and by memory."""
        return min(get_cpu_count(), 1 + _MAX_CONCURRENT_PIXELS // int(self.split.image_sizes.prod(1).max()))

    def _evict_entries(self) -> dict[int, bool]:
        """Free space for this split. Return the index of each missing image, and whether it fits."""
        entries = {path: path.stat() for path in self.directory.iterdir()}
        used_bytes = sum(stat.st_size for stat in entries.values())
        available_bytes = min(_get_limit_bytes(), (used_bytes + shutil.disk_usage(self.directory).free) // 2)
        missing = {}
        # A split may list an image twice, and the dictionary counts its entry once.
        for path, index in {Path(path): index for index, path in enumerate(self._entry_paths)}.items():
            byte_count = 3 * int(self._entry_sizes[index].prod())
            if byte_count > available_bytes:
                missing[index] = False
                continue
            available_bytes -= byte_count
            if path in entries and entries.pop(path).st_size == byte_count:
                path.touch()
            else:
                missing[index] = True
        for path, stat in sorted(entries.items(), key=lambda item: -item[1].st_mtime_ns):
            available_bytes -= stat.st_size
            if available_bytes < 0:
                with contextlib.suppress(PermissionError):  # on Windows, while another run reads the file
                    path.unlink()
        return missing

    def _add_entry(self, index: int, should_store: bool) -> None:
        pixels = self._decode_entry(index)
        if should_store:
            write_atomic(Path(self._entry_paths[index]), pixels.tobytes(), durable=False)

    def _decode_entry(self, index: int) -> np.ndarray:
        path = self.split.get_image_path(index)
        image = decode_image(path, self.intensity_range)
        if list(image.shape[1::-1]) != self.split.image_sizes[index].tolist():
            raise UserError(f"{path} does not have the size that its header declares. Save it again.")
        return resize_longest_side(image, int(self._entry_sizes[index].max()))

    def _compute_key(self, path: Path, longest_side: int) -> str:
        stat = path.stat()
        # An editor can keep the size and restore mtime, but not ctime.
        key = (str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, longest_side, _CACHE_VERSION)
        return hashlib.blake2b(repr((key, self.intensity_range)).encode(), digest_size=16).hexdigest()


def _get_limit_bytes() -> int:
    gigabytes = os.environ.get("PSYOLO_CACHE_GB", DEFAULT_LIMIT_GB)
    try:
        return int(float(gigabytes) * 1e9)
    except (ValueError, OverflowError):
        raise UserError(f"PSYOLO_CACHE_GB must be a number of gigabytes, not '{gigabytes}'.") from None
