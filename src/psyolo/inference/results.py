"""The result that a predictor returns for one image or video frame."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from psyolo.data.image_io import IntensityRange, encode_jpeg
from psyolo.errors import UserError
from psyolo.inference.image_references import ArrayReference, FileReference
from psyolo.structures import Detections
from psyolo.utils.file_io import check_output_paths, write_atomic
from psyolo.utils.imports import import_optional
from psyolo.visualization.drawing import draw_detections


@dataclass(frozen=True, repr=False)
class FrameDetections(Detections):
    """The detections of one image or video frame, and its origin. Indexing and iteration give this type."""

    names: list[str]  # the class name of each box
    path: Path | None  # of the image or video file
    frame: int | None  # the zero-based index in a video
    image: np.ndarray | None = None  # RGB uint8; only `stream` sets it
    class_names: list[str] = field(default_factory=list, kw_only=True)  # of the model, indexed by `labels`
    _reference: FileReference | ArrayReference | None = field(default=None, kw_only=True)  # without `image`

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> Self:
        indices = np.atleast_1d(np.arange(len(self))[index])
        names = [self.names[row] for row in indices.tolist()]
        return replace(self, **vars(Detections.__getitem__(self, indices)), names=names)

    def __repr__(self) -> str:
        counts = [f"{count} {name}" for name, count in Counter(self.names).most_common()]
        origin = f", path={str(self.path)!r}" if self.path else ""
        origin += "" if self.frame is None else f", frame={self.frame}"
        return f"FrameDetections({', '.join(counts) or 'no objects'}{origin})"

    def _repr_jpeg_(self) -> bytes | None:
        with suppress(UserError):  # without an image, a notebook shows the repr
            return encode_jpeg(self.plot())
        return None

    def release_image(self, intensity_range: IntensityRange | None) -> Self:
        """Return this result with a reference instead of `image`. A file is read with `intensity_range`."""
        if self.path:
            return replace(self, image=None, _reference=FileReference(self.path, self.frame, intensity_range))
        return (
            self if self.image is None else replace(self, image=None, _reference=ArrayReference(self.image))
        )

    def read_image(self) -> np.ndarray:
        """Return the RGB uint8 image of these detections."""
        if self.image is not None:
            return self.image
        if self._reference is None:
            raise UserError("This result has no image. Pass it as `image`.")
        return self._reference.read_image()

    def plot(self, image: np.ndarray | None = None) -> np.ndarray:
        """Return an RGB copy of the result's image, or of `image`, with boxes, captions and a legend."""
        return draw_detections(self.read_image() if image is None else image, self, self.class_names)

    def save_plot(self, path: str | Path, image: np.ndarray | None = None) -> None:
        """Write `plot(image)` to a new .jpg or .png file."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
            raise UserError(f"`path` ({path}) must end in .jpg or .png.")
        check_output_paths([self.path], [path])
        pixels = cv2.cvtColor(self.plot(image), cv2.COLOR_RGB2BGR)
        write_atomic(path, cv2.imencode(path.suffix, pixels)[1].tobytes())

    def crop_objects(self, margin: int = 0, image: np.ndarray | None = None) -> list[np.ndarray]:
        """Return an RGB copy of each box's pixels, with `margin` pixels around it, clipped to the image."""
        image = self.read_image() if image is None else image
        corners = np.hstack([np.floor(self.boxes[:, :2]) - margin, np.ceil(self.boxes[:, 2:]) + margin])
        windows = corners.clip(min=0).astype(int).tolist()
        return [image[top:bottom, left:right].copy() for left, top, right, bottom in windows]

    def to_pandas(self) -> Any:
        """Return a DataFrame with a row per box."""
        columns: dict[str, Any] = dict(zip(("x1", "y1", "x2", "y2"), self.boxes.T, strict=True))
        columns |= {"score": self.scores, "label": self.labels, "name": np.array(self.names, str)}
        if self.track_ids is not None:
            columns["track_id"] = self.track_ids
        columns |= {"path": str(self.path) if self.path else None, "frame": self.frame}
        return import_optional("pandas", "pandas").DataFrame(columns)

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections` with copies of the arrays."""
        return import_optional("supervision", "supervision").Detections(
            xyxy=self.boxes.copy(),
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.names, str)},
        )
