"""References from a result to its image, with which a list of results does not hold all pixels."""

import threading
import weakref
import zlib
from collections import deque
from contextlib import suppress
from pathlib import Path

import numpy as np

from psyolo.data.image_io import IntensityRange
from psyolo.errors import UserError
from psyolo.inference.sources import iterate_frames

MAX_RETAINED_BYTES = 256 * 2**20
_CHECKSUM_ROW_COUNT = 32


class FileReference:
    """Decodes an image or a video frame again on demand."""

    def __init__(self, path: Path, frame_index: int | None, intensity_range: IntensityRange | None) -> None:
        self._path, self._frame_index, self._intensity_range = path.absolute(), frame_index, intensity_range
        self._version = self._read_version()

    def read_image(self) -> np.ndarray:
        """Return the RGB pixels. A video is decoded from its start."""
        if self._version is not None and self._path.is_file() and self._read_version() == self._version:
            for frame in iterate_frames(self._path, self._intensity_range):
                if frame.frame_index == self._frame_index:
                    return frame.image
        raise UserError(f"{self._path} was changed or removed after the prediction. Predict on it again.")

    def _read_version(self) -> tuple[int, int] | None:
        with suppress(OSError):
            status = self._path.stat()
            return status.st_size, status.st_mtime_ns
        return None


class ArrayReference:
    """Refers to an in-memory image without a copy. The latest MAX_RETAINED_BYTES of images are kept alive."""

    _retained_images: deque[np.ndarray] = deque()  # noqa: RUF012
    _retained_bytes = 0
    _lock = threading.Lock()

    def __init__(self, image: np.ndarray) -> None:
        self._image: weakref.ref[np.ndarray] | None = weakref.ref(image)
        self._checksum, cls = _compute_checksum(image), ArrayReference
        with cls._lock:
            cls._retained_images.append(image)
            cls._retained_bytes += image.nbytes
            while cls._retained_bytes > MAX_RETAINED_BYTES and len(cls._retained_images) > 1:
                cls._retained_bytes -= cls._retained_images.popleft().nbytes

    def __getstate__(self) -> dict[str, None]:
        return {"_image": None}  # a weak reference cannot be pickled

    def read_image(self) -> np.ndarray:
        """Return the RGB pixels, unless they were freed or overwritten."""
        image = self._image() if self._image else None
        if image is None or _compute_checksum(image) != self._checksum:
            raise UserError("The image of this result was freed or overwritten. Pass it as `image`.")
        return image


def _compute_checksum(image: np.ndarray) -> int:
    """Hash evenly spaced rows, which is enough to detect a reused frame buffer."""
    return zlib.crc32(image[:: max(len(image) // _CHECKSUM_ROW_COUNT, 1)].tobytes())
