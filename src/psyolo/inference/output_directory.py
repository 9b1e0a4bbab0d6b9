"""The output directory of `predict`: unique file names, exclusive use, and reruns after an interruption."""

import json
import os
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from filelock import FileLock, Timeout

from psyolo.checkpoint.weights import ModelMetadata
from psyolo.data.formats.visdrone import OTHERS_CATEGORY_ID
from psyolo.data.image_io import is_tiff_file
from psyolo.errors import UserError, format_suggestion
from psyolo.inference.dataset_writers import CocoDatasetWriter, YoloDatasetWriter
from psyolo.inference.frame import Frame
from psyolo.inference.georeferencing.writer import GeoJsonWriter
from psyolo.inference.sources import count_pages, is_video
from psyolo.inference.tracking.writers import CountsWriter, MotWriter
from psyolo.inference.writers import (
    AnnotatedImageWriter,
    CocoWriter,
    InputName,
    OutputNames,
    ResultWriter,
    VisDroneWriter,
)
from psyolo.structures import Detections
from psyolo.utils.file_io import check_output_paths, iterate_run_paths, read_json, write_atomic

RESULT_WRITERS: dict[str, type[ResultWriter]] = {
    "json": CocoWriter,
    "pictures": AnnotatedImageWriter,
    "visdrone": VisDroneWriter,
    "coco": CocoDatasetWriter,
    "yolo": YoloDatasetWriter,
    "geojson": GeoJsonWriter,
    "mot": MotWriter,
    "counts": CountsWriter,
}
# Lists the files of an unfinished prediction. Only a rerun on its inputs may replace them.
MANIFEST_FILE_NAME = ".predict-incomplete.json"
_LOCK_FILE_NAME = ".predict.lock"


class OutputDirectory(ExitStack):
    """Writes "json" and `formats` to `path`, or to a new directory in runs/. The first frame creates it.

    `inputs` is the input files, or the stem of a live source's outputs. Raises UserError if an output
    exists, unless an interrupted prediction left it.
    """

    def __init__(
        self,
        path: Path | None,
        formats: Collection[str],
        inputs: Sequence[Path] | str,
        metadata: ModelMetadata,
    ) -> None:
        super().__init__()
        for name in formats:
            if name not in RESULT_WRITERS:
                raise UserError(f"Unknown `save` value '{name}'. {format_suggestion(name, RESULT_WRITERS)}")
        if "visdrone" in formats and len(metadata.class_names) >= OTHERS_CATEGORY_ID:
            raise UserError("VisDrone result files support at most 10 classes. Set `save` to json or yolo.")
        self.path, self._formats, self._metadata = path, dict.fromkeys(["json", *formats]), metadata
        self._names: OutputNames
        if isinstance(inputs, str):
            self._names = {
                None: InputName(PurePosixPath(f"{inputs}.mp4"), inputs, is_video=True, has_frames=True)
            }
        else:
            self._names = _assign_output_names(inputs)
        self._writers: list[ResultWriter] = []
        if path:
            self._check_outputs(path)

    def __exit__(self, *exception_info: Any) -> None:
        """Close the files, and raise a write error as a UserError that names the directory."""
        try:
            super().__exit__(*exception_info)
            error = exception_info[1]
        except OSError as closing_error:
            error = closing_error
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise UserError(f"Cannot write to {self.path or 'runs'}: {error.strerror}.") from None

    def count_still_images(self) -> int | None:
        """Return the number of inputs, or None if one of them has several frames."""
        return None if any(name.has_frames for name in self._names.values()) else len(self._names)

    def write(self, frame: Frame, detections: Detections) -> None:
        """Write the results of one frame in every format."""
        if not self._writers:
            self._open_writers()
        for writer in self._writers:
            writer.write(frame, detections)

    def finish(self) -> None:
        """Close the files and mark them as complete, so that no later prediction replaces them."""
        for writer in self._writers:
            writer.close()
        if self.path and self._writers:
            (self.path / MANIFEST_FILE_NAME).unlink(missing_ok=True)

    def _open_writers(self) -> None:
        directory = self.path = self.path or _create_default_directory()
        directory.mkdir(parents=True, exist_ok=True)
        try:
            self.enter_context(FileLock(directory / _LOCK_FILE_NAME, timeout=0))
        except Timeout:
            raise UserError(f"Another prediction is writing to {directory}. Choose another `out`.") from None
        self.callback(_remove_lock_file, directory)
        manifest, files = self._check_outputs(directory)  # again, now that no other process can write
        for file in files:
            file.unlink(missing_ok=True)
        write_atomic(directory / MANIFEST_FILE_NAME, json.dumps(manifest))
        self._writers = [self.enter_context(writer) for writer in self._build_writers(directory)]

    def _build_writers(self, directory: Path) -> list[ResultWriter]:
        return [RESULT_WRITERS[name](directory, self._names, self._metadata) for name in self._formats]

    def _check_outputs(self, directory: Path) -> tuple[dict[str, list[str]], list[Path]]:
        """Return the manifest of this prediction, and the files that are free or may be replaced."""
        writers, manifest_path = self._build_writers(directory), directory / MANIFEST_FILE_NAME
        outputs = dict.fromkeys(
            path for writer in writers for key in self._names for path in writer.list_output_paths(key)
        )
        inputs = [str(path.absolute()) for path in self._names if path]
        previous = read_json(manifest_path) if manifest_path.exists() else {"inputs": []}
        # A live source has no input path, and no rerun can restore its recording.
        is_rerun = previous["inputs"] and set(previous["inputs"]) <= set(inputs)
        incomplete_paths = {directory / name for name in previous["outputs"]} if is_rerun else set()

        def is_incomplete(path: Path) -> bool:
            return path in incomplete_paths or (path.parent in incomplete_paths and path.stem.isdecimal())

        # The output of a video or multi-page TIFF can be a directory with a file per frame.
        files = [file for path in outputs for file in (path.glob("[!.]*") if path.is_dir() else [path])]
        check_output_paths(self._names, files, is_incomplete)
        output_names = [path.relative_to(directory).as_posix() for path in outputs]
        return {"inputs": inputs, "outputs": output_names}, files


def _create_default_directory() -> Path:
    paths = iterate_run_paths("predict")
    Path("runs").mkdir(exist_ok=True)
    while True:
        with suppress(FileExistsError):  # mkdir is atomic, so concurrent commands get different directories
            (path := next(paths)).mkdir()
            return path


def _remove_lock_file(directory: Path) -> None:
    with suppress(OSError):  # Windows cannot remove an open file
        (directory / _LOCK_FILE_NAME).unlink()


def _assign_output_names(paths: Sequence[Path]) -> OutputNames:
    """Make the stems unique, ignoring case: colliding ones keep their suffix, and then get a counter."""
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (keeps symlink names)
    root = os.path.commonpath([path.parent for path in absolute_paths])
    relative_paths = [PurePosixPath(path.relative_to(root).as_posix()) for path in absolute_paths]
    counts = Counter(str(path.with_suffix("")).casefold() for path in relative_paths)
    used_stems: set[str] = set()
    names: OutputNames = {}
    for path, relative_path in zip(paths, relative_paths, strict=True):
        stem = str(relative_path.with_suffix(""))
        stem = base_stem = stem if counts[stem.casefold()] == 1 else str(relative_path)
        while stem.casefold() in used_stems:
            counts[base_stem.casefold()] += 1
            stem = f"{base_stem}-{counts[base_stem.casefold()]}"
        used_stems.add(stem.casefold())
        has_frames = is_video(path) or (is_tiff_file(path) and count_pages(path) > 1)
        names[path] = InputName(relative_path, stem, is_video(path), has_frames)
    return names
