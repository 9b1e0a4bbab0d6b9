"""The writer of `save` geojson."""

import functools
import os
import tempfile
from pathlib import Path
from typing import Self

import numpy as np

from psyolo.inference.frame import Frame
from psyolo.inference.georeferencing.alignment import extract_features
from psyolo.inference.georeferencing.camera import CameraPose
from psyolo.inference.georeferencing.geojson import format_geojson
from psyolo.inference.georeferencing.views import ImageFeatures, MapFrame, View
from psyolo.inference.writers import ResultWriter
from psyolo.structures import Detections
from psyolo.utils.file_io import write_atomic

GEOJSON_FILE_NAME = "detections.geojson"


class GeoJsonWriter(ResultWriter):
    """Collects the georeferenced frames, and writes their objects when it is closed without an error."""

    def get_output_path(self, input_path: Path | None) -> Path:
        return self.directory / GEOJSON_FILE_NAME

    def __enter__(self) -> Self:
        self._views: list[View] = []
        # Image features take 0.3 MB per photo, and /tmp may be in memory.
        self._feature_file = self.enter_context(tempfile.TemporaryFile(dir=self.directory))
        self.push(self._write_file)
        return self

    def write(self, frame: Frame, detections: Detections) -> None:
        if not isinstance(frame, MapFrame) or frame.georeference is None:
            return  # MapInputs has reported it
        load_features = None
        if isinstance(frame.georeference, CameraPose):
            load_features = functools.partial(self._load_features, self._feature_file.seek(0, os.SEEK_END))
            for array in extract_features(frame.image):
                np.save(self._feature_file, array)
        file_name = str(self.names[frame.path].relative_path)
        size = frame.full_size or (frame.image.shape[1], frame.image.shape[0])
        self._views.append(View(file_name, size, frame.georeference, detections, load_features))

    def _load_features(self, offset: int) -> ImageFeatures:
        self._feature_file.seek(offset)
        return ImageFeatures(np.load(self._feature_file), np.load(self._feature_file))

    def _write_file(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            write_atomic(self.get_output_path(None), format_geojson(self._views, self.metadata.class_names))
