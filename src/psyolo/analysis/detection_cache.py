"""Named model sources, and their detections on a split, which are cached in their run directories."""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from psyolo.config.experiment import Experiment
from psyolo.config.fingerprint import fingerprint_dependencies
from psyolo.data.detection_files import read_detections
from psyolo.data.formats.base import DatasetReader
from psyolo.data.formats.discovery import open_dataset
from psyolo.data.image_cache import ImageCache
from psyolo.data.split import Split
from psyolo.errors import UserError
from psyolo.inference import model_source
from psyolo.inference.config import InferenceConfig
from psyolo.inference.model_source import DetectionsSource, ExportSource, FileSource, RunSource, WeightsSource
from psyolo.inference.predictor import build_predictor
from psyolo.inference.validation import predict_split
from psyolo.structures import Detections
from psyolo.utils.config import config_from_dict
from psyolo.utils.file_io import write_atomic
from psyolo.utils.provenance import compute_source_hash

_ARRAY_NAMES = ("boxes", "scores", "labels")
_SOURCE_TYPES = (RunSource, WeightsSource, ExportSource, DetectionsSource)


def resolve_named_sources(paths: Sequence[str | Path], *, use_last: bool) -> dict[str, FileSource]:
    """Resolve `paths`, and name each by its path below their common parent. Repeated names get a number."""
    absolute_paths = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100  (keeps symlink names)
    common_parent = os.path.commonpath([path.parent for path in absolute_paths])
    names = [path.relative_to(common_parent).as_posix() for path in absolute_paths]
    names = [f"{name} ({number})" if names.count(name) > 1 else name for number, name in enumerate(names, 1)]
    sources = (model_source.resolve_model_source(path, _SOURCE_TYPES, use_last=use_last) for path in paths)
    return dict(zip(names, sources, strict=True))


def read_experiment(source: FileSource) -> Experiment | None:
    """Return the experiment recorded in the weights of `source`. None for exports and detections."""
    if not isinstance(source, RunSource | WeightsSource):
        return None
    saved = model_source.read_metadata(source).training.get("experiment")
    return config_from_dict(Experiment, saved) if saved else None


def open_source_dataset(sources: Iterable[FileSource], data: str | Path | None) -> DatasetReader:
    """Open `data`, or if that is None the dataset that the first run among `sources` was trained on."""
    if data is None:
        runs = (source.run_directory for source in sources if isinstance(source, RunSource))
        data = next((run.read_config()["data"]["path"] for run in runs), None)
        if data is None or not Path(data).exists():
            raise UserError(f"Pass `data`, as {data} does not exist." if data else "Pass `data`.")
    return open_dataset(data)


def get_detections(source: FileSource, split: Split, split_name: str, device: str) -> list[Detections]:
    """Return the detections of `source` for each image of `split`, with the evaluation defaults.

    A run's cache is valid until its weights, the split, psyolo's source or the custom code changes.
    """
    if isinstance(source, DetectionsSource):
        return read_detections(source.path, split)
    if not isinstance(source, RunSource):
        return _predict(source, split, device)
    cache_path = source.run_directory.path / "detections" / f"{source.path.stem}-{split_name}.npz"
    experiment = read_experiment(source)
    custom_code = experiment and fingerprint_dependencies(experiment).get("custom_code")
    inputs = (split.compute_fingerprint(), split.content_fingerprint, compute_source_hash(), custom_code)
    key = hashlib.sha256(source.path.read_bytes() + repr(inputs).encode()).hexdigest()
    if not (detections := _load_cache(cache_path, key)):
        detections = _predict(source, split, device)
        with contextlib.suppress(UserError):  # the run directory may be read-only
            _save_cache(cache_path, key, detections)
    return detections


def _predict(source: FileSource, split: Split, device: str) -> list[Detections]:
    predictor = build_predictor(source, InferenceConfig(), device)
    images = ImageCache(split, predictor.image_size, predictor.metadata.intensity_range)
    images.populate_cache()
    return predict_split(predictor, images)


def _save_cache(path: Path, key: str, detections: Sequence[Detections]) -> None:
    arrays = {name: np.concatenate([getattr(image, name) for image in detections]) for name in _ARRAY_NAMES}
    buffer, counts = io.BytesIO(), [len(image.scores) for image in detections]
    np.savez(buffer, key=key, counts=counts, allow_pickle=False, **arrays)
    write_atomic(path, buffer.getvalue())


def _load_cache(path: Path, key: str) -> list[Detections] | None:
    if not path.exists():
        return None
    with np.load(path) as saved:
        if saved["key"] != key:
            return None
        arrays = (np.split(saved[name], saved["counts"].cumsum()[:-1]) for name in _ARRAY_NAMES)
        return list(map(Detections, *arrays))
