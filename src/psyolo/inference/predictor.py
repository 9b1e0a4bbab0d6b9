"""The predictor, which joins preprocessing, a backend and postprocessing."""

import copy
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from typing import Any, Self

import numpy as np

from psyolo.backends.base import Backend, load_export
from psyolo.backends.exported import CpuBackend
from psyolo.checkpoint.weights import Weights
from psyolo.errors import UserError
from psyolo.inference.config import InferenceConfig, apply_inference_options
from psyolo.inference.frame import Frame
from psyolo.inference.model_source import ExportSource, FileSource
from psyolo.inference.postprocessing import restore_boxes, select_detections
from psyolo.inference.preprocessing import Letterbox, Size, apply_letterboxes, plan_letterbox
from psyolo.inference.results import FrameDetections
from psyolo.inference.settings import resolve_class_labels, resolve_config
from psyolo.inference.sources import MIN_PARALLEL_FRAMES, ImageSource, has_many_frames, iterate_frames
from psyolo.inference.tiling import compute_tile_windows, merge_tile_detections
from psyolo.inference.tracking.regions import RegionSpecs
from psyolo.inference.tracking.tracker import Tracker
from psyolo.structures import Detections, Predictions
from psyolo.utils.concurrency import batch_items, map_in_threads, prefetch_items

_MAX_CPU_WORKERS = 8
_GPU_WORKERS = 2  # one stages a batch in pinned memory while the other uses the device
_MAX_CHUNK_PIXELS = 32 * 1920 * 1080  # bounds the memory of the frames that are batched together
_AUTO_TILE_FACTOR = 1.5  # an image is tiled if its longest side exceeds the train images' by this factor
# Assumed for weights without `source_size_range`: train images up to 2K, upscaled at most by 2.
_DEFAULT_MAX_SOURCE_SIZE, _DEFAULT_MAX_UPSCALE = 2048, 2
# A CUDA graph has one set of output buffers. The locks are not attributes, so a Predictor can be pickled.
_device_locks: dict[str, threading.Lock] = defaultdict(threading.Lock)


class Predictor:
    """Detects objects with a backend, from any thread. Batching affects only rounding and ties."""

    def __init__(self, backend: Backend, config: InferenceConfig) -> None:
        self.backend, self.metadata, self.device = backend, backend.metadata, backend.device
        self.class_names = self.metadata.class_names
        self.is_on_gpu = str(self.device).startswith("cuda")
        # A larger image is resized on the host, which reads fewer of its pixels than an upload would.
        self.max_upload_pixels = 3840 * 2160
        self._selected_labels: list[int] | None = None
        self._padded_batch_sizes: dict[Size, int] | None = None  # by padded size; set in worker threads
        self._source_size_range = self.metadata.source_size_range or (
            self.metadata.image_size // _DEFAULT_MAX_UPSCALE,
            _DEFAULT_MAX_SOURCE_SIZE,
        )
        self._configure(config)

    def _configure(self, config: InferenceConfig) -> None:
        self._requested_config, self.config = config, resolve_config(config, self.backend)
        shape = self.backend.input_shape
        self._fixed_size = (shape[2], shape[1]) if shape else None
        default_size = max(self._fixed_size) if self._fixed_size else self.metadata.image_size
        self.image_size = config.image_size if isinstance(config.image_size, int) else default_size
        # A CPU is fastest while the feature maps fit in its cache, and with a frame for each thread.
        requested_size = config.batch_size or (shape[0] if shape else 32 if self.is_on_gpu else None)
        self.batch_size, self._chunk_size = requested_size or 2, requested_size or 1

    def with_options(self, **options: Any) -> Self:
        """Return a predictor that shares the model, with other `classes` or fields of InferenceConfig."""
        predictor = copy.copy(self)
        if "classes" in options:
            predictor._selected_labels = resolve_class_labels(options.pop("classes"), self.class_names)
        if options:
            config = apply_inference_options(self._requested_config, options)
            if config.precision != self.config.precision:
                raise UserError("`precision` is fixed once a model is loaded. Pass it to `psyolo.load`.")
            predictor._configure(config)
        return predictor

    def __call__(self, images: ImageSource, **options: Any) -> list[FrameDetections]:
        """Return one result per image or video frame.

        `images` is a file, directory, glob pattern, RGB array, tensor or PIL image, or a list of any.
        `options`, such as `min_score`, `nms_iou` and `classes`, apply to this call only.
        """
        if isinstance(images, int):
            raise UserError("A camera has no last frame. Iterate over `stream(camera_index)` instead.")
        intensity_range = self.metadata.intensity_range
        return [result.release_image(intensity_range) for result in self.stream(images, **options)]

    def stream(
        self, source: ImageSource, *, track: bool = False, **options: Any
    ) -> Iterator[FrameDetections]:
        """Yield one result at a time, with its image, in constant memory. `source` may be a camera index.

        `track` adds `track_ids`. For counts, see `build_tracker`.
        """
        predictor = self.with_options(**options) if options else self
        if track:
            yield from predictor.build_tracker().stream(source)
        else:
            yield from itertools.starmap(predictor.build_result, predictor.predict_source(source))

    def build_tracker(
        self, lines: RegionSpecs = None, zones: RegionSpecs = None, follow_ground: bool = False
    ) -> Tracker:
        """Return a new Tracker, which tracks and counts this predictor's detections."""
        return Tracker(self, lines, zones, follow_ground)

    def build_result(self, frame: Frame, detections: Detections) -> FrameDetections:
        """Return `detections` with their class names, and the image and origin of `frame`."""
        names = [self.class_names[label] for label in detections.labels.tolist()]
        return FrameDetections(
            **vars(detections),
            names=names,
            path=frame.path,
            frame=frame.frame_index,
            image=frame.image,
            class_names=list(self.class_names),
        )

    def predict_source(self, source: ImageSource) -> Generator[tuple[Frame, Detections]]:
        """Yield each frame of `source` with its detections, in order."""
        parallel = has_many_frames(source, 2 if self._chunk_size > 1 else MIN_PARALLEL_FRAMES)
        return self.predict_frames(iterate_frames(source, self.metadata.intensity_range), parallel=parallel)

    def predict_frames(self, frames: Iterable[Frame], parallel: bool) -> Generator[tuple[Frame, Detections]]:
        """Yield each frame with its detections, in order.

        `parallel` trades latency for throughput: it reads ahead, to batch frames and to use several threads.
        """
        if not parallel:
            yield from ((frame, self.predict_image(frame.image)) for frame in frames)
            return
        predictor, worker_count, initializer = self._build_worker_predictor()

        def predict_chunk(chunk: list[Frame]) -> Iterable[tuple[Frame, Detections]]:
            return zip(chunk, predictor.predict_images([frame.image for frame in chunk]), strict=True)

        with ExitStack() as stack:
            chunks = batch_items(frames, self._is_chunk_full)
            if self.is_on_gpu:
                chunks = stack.enter_context(closing(prefetch_items(chunks, 1)))
            results = map_in_threads(predict_chunk, chunks, worker_count, initializer)
            yield from itertools.chain.from_iterable(stack.enter_context(closing(results)))

    def _build_worker_predictor(self) -> tuple[Self, int, Callable[[], None] | None]:
        """Return a predictor for concurrent worker threads, their count, and their initializer."""
        predictor, worker_count, initializer = copy.copy(self), 1, None
        predictor._padded_batch_sizes = {}
        # On a CPU, a single-threaded model per core has a higher throughput than one thread pool.
        if self.is_on_gpu:
            worker_count = _GPU_WORKERS
        elif isinstance(self.backend, CpuBackend):
            worker_count = min(self.backend.thread_count, _MAX_CPU_WORKERS)
            predictor.backend = self.backend.divide_threads(worker_count)
        elif self.backend.name == "pytorch" and str(self.device) == "cpu":
            from psyolo.utils.device import divide_torch_threads

            worker_count, initializer = divide_torch_threads(_MAX_CPU_WORKERS)
        return predictor, worker_count, initializer

    def predict_image(self, image: np.ndarray) -> Detections:
        """Detect in an RGB uint8 `image` [height, width, 3], and in its tiles if it gets any."""
        return self.predict_images([image])[0]

    def predict_images(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Do `predict_image` for each of `images`, in batches of the windows that have one padded size."""
        image_windows = [self.compute_windows(*image.shape[1::-1]) for image in images]
        crops = [
            image[top:bottom, left:right]
            for image, windows in zip(images, image_windows, strict=True)
            for left, top, right, bottom in windows.tolist()
        ]
        crop_detections, multi_label = iter(self._predict_crops(crops)), self.config.multi_label
        # Classes are filtered last, so that an object of another class still suppresses its duplicates.
        return [
            self.filter_classes(
                merge_tile_detections(
                    list(itertools.islice(crop_detections, len(windows))), windows, multi_label
                )
            )
            for windows in image_windows
        ]

    def count_tiles(self, width: int, height: int) -> int:
        """Return the number of tiles that an image of this size gets, besides the whole image."""
        return len(self.compute_windows(width, height)) - 1

    def compute_input_size(self, longest_side: int) -> int:
        """Return the length that the `longest_side` of an image or a tile is resized to, in pixels."""
        if self.config.image_size != "auto":
            return self.image_size
        max_upscale = max(self.image_size / self._source_size_range[0], 1)
        return min(round(longest_side * max_upscale), self.image_size)

    def compute_windows(self, width: int, height: int) -> np.ndarray:
        """Return the xyxy windows of an image: the whole image, then its tiles."""
        tile_size, (min_size, max_size) = self.config.tile, self._source_size_range
        if tile_size == "auto":
            is_large = max(width, height) > _AUTO_TILE_FACTOR * max(max_size, self.image_size)
            tile_size = max((min_size + max_size) // 2, self.image_size) if is_large else None
            if tile_size and self._fixed_size:  # a square tile fills only the shorter side of the input
                tile_size = max(
                    tile_size * min(self._fixed_size) // max(self._fixed_size), min(self._fixed_size)
                )
        if tile_size is None:
            return np.array([(0, 0, width, height)])
        return compute_tile_windows(width, height, tile_size, self.config.tile_overlap)

    def _is_chunk_full(self, frames: list[Frame]) -> bool:
        pixel_count = sum(frame.image.size // 3 for frame in frames)
        return len(frames) == self._chunk_size or pixel_count >= _MAX_CHUNK_PIXELS

    def filter_classes(self, detections: Detections) -> Detections:
        """Keep the detections of the selected `classes`."""
        if self._selected_labels is None:
            return detections
        return detections[np.isin(detections.labels, self._selected_labels)]

    def _predict_crops(self, crops: Sequence[np.ndarray]) -> list[Detections]:
        is_worker = self._padded_batch_sizes is not None
        if len(crops) >= MIN_PARALLEL_FRAMES * self._chunk_size and not (is_worker or self.is_on_gpu):
            predictor, worker_count, initializer = self._build_worker_predictor()
            chunks = itertools.batched(crops, self._chunk_size)
            chunk_results = map_in_threads(predictor._predict_crops, chunks, worker_count, initializer)
            return list(itertools.chain.from_iterable(chunk_results))
        sizes = (crop.shape[1::-1] for crop in crops)
        letterboxes = [
            plan_letterbox(size, self.compute_input_size(max(size)), self._fixed_size) for size in sizes
        ]
        groups = defaultdict(list)
        results: dict[int, Detections] = {}
        for index, letterbox in enumerate(letterboxes):
            groups[letterbox.padded_size].append(index)
        for indices in groups.values():
            for batch in itertools.batched(indices, self.batch_size):
                detections = self._predict_batch([crops[i] for i in batch], [letterboxes[i] for i in batch])
                results.update(zip(batch, detections, strict=True))
        return [restore_boxes(results[index], letterbox) for index, letterbox in enumerate(letterboxes)]

    def _predict_batch(self, images: list[np.ndarray], letterboxes: list[Letterbox]) -> list[Detections]:
        """Return the detections in input pixels. `letterboxes` have one padded size."""
        if not self.is_on_gpu:
            return select_detections(self.backend(apply_letterboxes(images, letterboxes)), self.config)
        from psyolo.inference.device_preprocessing import letterbox_on_device, stage_images

        stacks = stage_images(images, letterboxes, self.device, self.max_upload_pixels)
        batch_size = len(images)
        with _device_locks[str(self.device)]:
            # Pad a short batch to the size of an earlier one, whose CUDA graph it then replays.
            if (known_sizes := self._padded_batch_sizes) is not None:
                padded_size = letterboxes[0].padded_size
                batch_size = known_sizes[padded_size] = max(known_sizes.get(padded_size, 0), batch_size)
            boxes, scores = self.backend(letterbox_on_device(stacks, batch_size, self.device))
            return select_detections(Predictions(boxes[: len(images)], scores[: len(images)]), self.config)


def build_predictor(source: FileSource, config: InferenceConfig, device: str = "auto") -> Predictor:
    """Load weights, a run's weights or an export. `device` is auto, cpu, mps, cuda or cuda:N."""
    if isinstance(source, ExportSource):
        return Predictor(load_export(source.path, config.precision, device), config)
    # These import torch, which takes seconds.
    from psyolo.backends.pytorch import PyTorchBackend
    from psyolo.utils.device import resolve_device

    weights = Weights.read(source.path)
    model, metadata = weights.build_model(), weights.metadata
    return Predictor(PyTorchBackend(model, metadata, resolve_device(device), config.precision), config)
