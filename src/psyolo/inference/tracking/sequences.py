"""How inputs form sequences: a video is one, and so are the still images of one directory."""

import re
from collections.abc import Iterable
from pathlib import Path

from psyolo.data.image_io import is_tiff_file
from psyolo.inference.frame import Frame
from psyolo.inference.sources import count_pages, is_video


def get_sequence_path(frame: Frame) -> Path | None:
    """Return the video or the directory that `frame` belongs to, or None for a live or in-memory frame."""
    if frame.path is None:
        return None
    return (frame.path.parent if frame.frame_index is None else frame.path).absolute()


def sort_frame_paths(paths: Iterable[Path]) -> list[Path]:
    """Return `paths` with the still images of each directory adjacent, and 2.jpg before 10.jpg."""

    def get_sort_key(path: Path) -> tuple[Path, bool, list[str | int]]:
        has_frames = is_video(path) or (is_tiff_file(path) and count_pages(path) > 1)
        parts = re.split(r"(\d+)", path.name)  # the numbers are at odd indices
        return (
            path.absolute().parent,
            has_frames,
            [int(part) if i % 2 else part for i, part in enumerate(parts)],
        )

    return sorted(paths, key=get_sort_key)
