"""Files, videos, network streams, cameras and in-memory images as a sequence of RGB frames."""

import glob
import logging
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from psyolo.data.image_io import (
    IMAGE_SUFFIXES,
    IntensityRange,
    convert_to_uint8,
    decode_image,
    decode_pages,
    read_header,
)
from psyolo.errors import UserError
from psyolo.inference.frame import DEFAULT_FPS, MAX_FPS, Frame
from psyolo.utils.concurrency import map_in_threads, prefetch_items
from psyolo.utils.host import get_cpu_count
from psyolo.utils.text import format_count

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

# A directory scan takes these suffixes. A file that is named explicitly may have any.
STILL_SUFFIXES = IMAGE_SUFFIXES | {".avif", ".j2k", ".jfif", ".jp2", ".jpe", ".mpo", ".pgm", ".pnm", ".ppm"}
VIDEO_SUFFIXES = {
    *(".264", ".265", ".3gp", ".asf", ".avi", ".dav", ".dv", ".flv", ".gif", ".h264", ".h265", ".hevc"),
    *(".ivf", ".m2ts", ".m2v", ".m4v", ".mjpeg", ".mjpg", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"),
    *(".mxf", ".nut", ".ogv", ".ts", ".vob", ".webm", ".wmv", ".y4m"),
}
type ImageSource = str | Path | int | np.ndarray | torch.Tensor | Image.Image | Iterable[Any]
MIN_PARALLEL_FRAMES = 8  # fewer would leave the threads of a CPU idle
_STREAM_PREFIXES = ("http://", "https://", "rtsp://", "rtsps://")
_MAX_DECODER_THREADS = 8


def iterate_frames(source: ImageSource, intensity_range: IntensityRange | None) -> Iterator[Frame]:
    """Yield the frames of a path, glob pattern, URL, camera index, in-memory image or an iterable of any.

    `intensity_range` scales 16-bit images. An unreadable file raises a UserError if `source` names it,
    and is skipped with a warning if it is in a directory or matches a pattern.
    """
    if isinstance(source, int):
        yield from _read_camera(source)
    elif is_live(source):
        scheme, separator, address = str(source).partition("://")
        yield from _read_video(scheme.lower() + separator + address, intensity_range)
    elif isinstance(source, str | Path):
        path = Path(source).expanduser()
        if not path.is_file():
            yield from prefetch_items(read_files(find_files(source), intensity_range, log.warning))
        else:
            frames = _read_file(path, intensity_range)
            yield from prefetch_items(frames) if is_video(path) else frames
    elif isinstance(source, list | tuple) and len(source) > 1 and all(map(_is_file_path, source)):
        yield from prefetch_items(read_files(list(map(Path, source)), intensity_range))
    elif (
        isinstance(source, np.ndarray | Image.Image) or _is_tensor(source) or not isinstance(source, Iterable)
    ):
        for image in _convert_to_arrays(source):
            yield Frame(convert_to_uint8(image, intensity_range, "The image"))
    else:
        for item in source:
            if isinstance(item, int):
                raise UserError("Pass an image as an array, not as nested lists, and a camera index alone.")
            yield from iterate_frames(item, intensity_range)


def is_live(source: object) -> bool:
    """Return whether `source` is a camera index or the URL of a stream."""
    return isinstance(source, int) or (
        isinstance(source, str) and source.lower().startswith(_STREAM_PREFIXES)
    )


def find_files(source: str | Path) -> list[Path]:
    """Return a file itself, or the sorted images and videos directly in a directory or matching a pattern.

    The other files are counted in a log message.
    """
    paths, other_paths = _scan_files(source)
    skipped_paths = [path for path in other_paths if not path.is_dir()]
    counts = Counter(path.suffix.lower() or "without a suffix" for path in skipped_paths)
    suffix_counts = ", ".join(f"{count:,} {suffix}" for suffix, count in counts.most_common(5))
    skipped = f"Skipped {format_count(len(skipped_paths), 'file')} without an image or video suffix"
    summary = f" {skipped} ({suffix_counts}{', ...' if len(counts) > 5 else ''})." if counts else ""
    if not paths:
        raise UserError(
            f"{source} has no images or videos.{summary} For subdirectories, use the pattern 'DIR/**'."
        )
    if directory_count := len(other_paths) - len(skipped_paths):
        directories = format_count(directory_count, "subdirectory", "subdirectories")
        summary += f" Skipped {directories}, which 'DIR/**' includes."
    if summary:
        log.info(f"{source}:{summary}")
    return paths


def _scan_files(source: str | Path) -> tuple[list[Path], list[Path]]:
    """Return the sorted media files of `source`, and its other visible files and subdirectories."""
    path = Path(source).expanduser()
    if path.is_file():
        return [path], []
    if not path.is_dir() and "://" in str(source):
        raise UserError(
            f"A stream must be the only source, and start with one of {', '.join(_STREAM_PREFIXES)}."
        )
    if not path.is_dir() and not glob.has_magic(str(path)):
        raise UserError(f"There is no file or directory at {source}.")
    entries = path.iterdir() if path.is_dir() else map(Path, glob.iglob(str(path), recursive=True))  # noqa: PTH207
    visible = {entry for entry in entries if not entry.name.startswith(".")}
    files = {entry for entry in visible if not entry.is_dir()}
    suffixes = STILL_SUFFIXES | VIDEO_SUFFIXES
    media_files = {file for file in files if file.suffix.lower() in suffixes}
    return sorted(media_files), sorted((visible if path.is_dir() else files) - media_files)


def read_files(
    paths: Sequence[Path],
    intensity_range: IntensityRange | None,
    report_error: Callable[[str], None] | None = None,
) -> Iterator[Frame]:
    """Yield the frames of `paths` in order, while threads decode the next still images.

    For an unreadable file, call `report_error(message)` and continue, or without it raise a UserError.
    """

    def load_file(reader: Callable[[], Iterable[Frame]]) -> Iterable[Frame] | UserError:
        try:
            return reader()
        except UserError as error:
            return error

    readers = (_select_reader(path, intensity_range) for path in paths)
    thread_count = min(max(get_cpu_count() // 2, 1), _MAX_DECODER_THREADS)
    with closing(map_in_threads(load_file, readers, thread_count)) as results:
        for frames in results:
            try:
                if isinstance(frames, UserError):
                    raise frames
                yield from frames
            except UserError as error:
                if report_error is None:
                    raise
                report_error(str(error))


def has_many_frames(source: ImageSource, min_count: int = MIN_PARALLEL_FRAMES) -> bool:
    """Return whether `source` has a video file or `min_count` images, none of which has to be waited for."""
    if isinstance(source, str | Path) and not is_live(source):
        source = _scan_files(source)[0]
    if isinstance(source, np.ndarray) or _is_tensor(source):
        return np.ndim(source) == 4 and np.shape(source)[0] >= min_count  # type: ignore[arg-type]
    if not isinstance(source, list | tuple) or any(
        is_live(item) or isinstance(item, Iterator) for item in source
    ):
        return False
    return len(source) >= min_count or any(_is_file_path(item) and is_video(Path(item)) for item in source)


def is_video(path: Path) -> bool:
    """Return whether `path` is a video: by its suffix if that is known, else by its content."""
    suffix = path.suffix.lower()
    return suffix in VIDEO_SUFFIXES or (suffix not in STILL_SUFFIXES and count_pages(path) == 0)


def count_pages(path: Path) -> int:
    """Return the page count of the image at `path`, or 0 if it is not a readable image."""
    with suppress(UserError):
        return read_header(path).page_count
    return 0


def _select_reader(path: Path, intensity_range: IntensityRange | None) -> Callable[[], Iterable[Frame]]:
    """Return a thread-safe function that decodes a still image, or returns a lazy iterator for another file.

    The header is read here, because `read_header` is not thread-safe.
    """
    with suppress(UserError):  # _read_file raises it again, in the order of the files
        if not is_video(path) and read_header(path).page_count == 1:
            return lambda: [Frame(decode_image(path, intensity_range), path)]
    return partial(_read_file, path, intensity_range)


def _read_file(path: Path, intensity_range: IntensityRange | None) -> Iterator[Frame]:
    if is_video(path):
        yield from _read_video(path, intensity_range)
    elif read_header(path).page_count > 1:
        yield from (
            Frame(page, path, index) for index, page in enumerate(decode_pages(path, intensity_range))
        )
    else:
        yield Frame(decode_image(path, intensity_range), path)


def _read_video(source: Path | str, intensity_range: IntensityRange | None) -> Iterator[Frame]:
    from psyolo.inference.video_reader import read_video  # PyAV is slow to import

    return read_video(source, intensity_range)


def _read_camera(camera_index: int) -> Iterator[Frame]:
    capture, frame_index = cv2.VideoCapture(camera_index), 0
    try:
        fps = rate if 0 < (rate := capture.get(cv2.CAP_PROP_FPS)) < MAX_FPS else DEFAULT_FPS
        while (image := capture.read()[1]) is not None:
            yield Frame(
                cv2.cvtColor(image, cv2.COLOR_BGR2RGB, image), None, frame_index, frame_index / fps, fps
            )
            frame_index += 1
    finally:
        capture.release()
    if frame_index == 0:
        raise UserError(f"Camera {camera_index} has no decodable frame.")


def _is_file_path(source: object) -> bool:
    return isinstance(source, str | Path) and Path(source).is_file()


def _is_tensor(source: object) -> bool:
    return "torch" in sys.modules and sys.modules["torch"].is_tensor(source)


def _convert_to_arrays(image: Any) -> Iterable[np.ndarray]:
    """Convert one in-memory image, or a batch, to uint8 or uint16 arrays [height, width, 1 or 3]."""
    if isinstance(image, Image.Image):
        if image.mode == "F" or (image.mode == "I" and not (np.asarray(image) >> 16 == 0).all()):
            raise UserError(f"Convert the PIL image of mode {image.mode} to integers from 0 to 65,535.")
        is_16_bit, image = image.mode.startswith("I"), ImageOps.exif_transpose(image)
        image = np.asarray(image).astype(np.uint16) if is_16_bit else np.asarray(image.convert("RGB"))
    elif _is_tensor(image):
        image = _convert_tensor_to_array(image.detach().cpu())
    if isinstance(image, np.ndarray) and image.dtype in (np.uint8, np.uint16) and image.size:
        image = image[..., None] if image.ndim == 2 else image
        if image.ndim in (3, 4) and image.shape[-1] in (1, 3):
            return image if image.ndim == 4 else [image]
    raise UserError(
        "An image must be a path, a PIL image, a tensor [3, height, width], or a uint8 or uint16 array: "
        "RGB [height, width, 3] or grayscale [height, width]."
    )


def _convert_tensor_to_array(tensor: "torch.Tensor") -> np.ndarray:
    """Move the channel dimension last, and scale floats from 0..1 to uint8."""
    if tensor.ndim > 2 and tensor.shape[-3] in (1, 3):
        tensor = tensor.movedim(-3, -1)
    if tensor.is_floating_point():
        if not ((tensor > -0.002) & (tensor < 1.002)).all():
            raise UserError("A float tensor must contain RGB values from 0 to 1, with no mean subtracted.")
        tensor = (tensor.float() * 255).round().clamp(0, 255).byte()
    return tensor.contiguous().numpy()
