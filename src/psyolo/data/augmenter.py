"""Draws the random parameters of training samples, and renders them on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from psyolo.data.config import AugmentConfig
from psyolo.data.image_cache import ImageCache
from psyolo.data.sampler import compute_sampling_weights
from psyolo.data.transforms.albumentations import TransformPipeline
from psyolo.data.transforms.color import scale_hsv
from psyolo.data.transforms.geometric import (
    AffineTransforms,
    flip_boxes,
    project_tiles,
    warp_boxes,
    warp_tiles,
)
from psyolo.ops.ragged import expand_group_sizes


class SampleParameters(NamedTuple):
    """Everything random about B samples. The host and the device loader render the same parameters."""

    tiles: np.ndarray  # [B, K, 8]; see `project_tiles`
    transform_seeds: list[dict[str, int]]  # per sample, the transforms to apply
    hsv_gains: np.ndarray  # [B, 3]
    is_flipped: np.ndarray  # [B] bool
    boxes: np.ndarray  # [T, 4] float32 xyxy, before the transforms and the flip
    labels: np.ndarray  # [T]
    sample_indices: np.ndarray  # [T], ascending: the sample that each box is in


class Augmenter:
    """Produces samples of `size` pixels: mosaic or crop, zoom and shift, albumentations, HSV gains, flip."""

    def __init__(self, images: ImageCache, config: AugmentConfig) -> None:
        self.images, self.config = images, config
        self.size = config.crop or images.image_size
        self.transforms = TransformPipeline(config.transforms, self.size)
        split, keep_mask = images.split, ~images.split.is_crowd
        image_indices = split.compute_image_indices()[keep_mask]
        scales = np.tile((images.image_sizes / split.image_sizes)[image_indices], 2)
        # The objects of image i are rows offsets[i]:offsets[i + 1], in pixels of the resized image.
        self.boxes = (split.boxes[keep_mask] * scales).clip(0, np.tile(images.image_sizes[image_indices], 2))
        self.labels = split.labels[keep_mask]
        self.offsets = image_indices.searchsorted(np.arange(len(split) + 1))
        weights = compute_sampling_weights(self.labels, image_indices, len(split), config)
        self._resampling_cdf = weights.cumsum() if config.crop and weights.any() else None

    def __len__(self) -> int:
        """Return the number of samples in an epoch."""
        return len(self.images.split) * (self.config.crops_per_image if self.config.crop else 1)

    def draw_parameters(
        self, indices: Sequence[int], rngs: Sequence[Generator], mosaic: bool
    ) -> SampleParameters:
        """Draw the samples `indices`, each from its own generator. `mosaic=False` disables mosaic."""
        config, count = self.config, len(indices)
        image_indices = np.zeros((count, 4 if config.mosaic else 1), np.int64)
        is_mosaic, mosaic_centers = np.zeros(count, bool), np.zeros((count, 1, 2), np.int64)
        geometry_draws, color_draws = np.empty((count, 3)), np.empty((count, 4))
        crop_points, transform_seeds = np.empty((count, 2)), []
        # Resuming depends on the order of these draws. All arithmetic follows the loop, for the whole batch.
        for row, (index, rng) in enumerate(zip(indices, rngs, strict=True)):
            is_mosaic[row] = mosaic and rng.random() < config.mosaic
            image_index, object_index = self._resample_rare_object(index % len(self.images.split), rng)
            image_indices[row, 0] = image_index
            if is_mosaic[row]:
                mosaic_centers[row] = rng.integers(self.size // 2, self.size * 3 // 2, 2)
                image_indices[row, 1:] = rng.integers(len(self.images.split), size=3)
            rng.random(out=geometry_draws[row])
            if config.crop:
                crop_points[row] = self._draw_crop_point(image_index, object_index, rng)
            transform_seeds.append(self.transforms.draw_seeds(rng))
            rng.random(out=color_draws[row])

        quadrants = np.arange(image_indices.shape[1])
        is_used = is_mosaic[:, None] | (quadrants == 0)
        image_sizes = self.images.image_sizes[image_indices] * is_used[..., None]
        mosaic_corners = mosaic_centers - image_sizes * (1 - np.column_stack([quadrants % 2, quadrants // 2]))
        corners = np.where(
            is_mosaic[:, None, None], mosaic_corners, (self.images.image_size - image_sizes) // 2
        )

        limits = np.array([config.zoom, config.shift, config.shift])
        jitter = 2 * limits * geometry_draws - limits
        zooms, centers = 1 + jitter[:, :1], (0.5 + jitter[:, 1:]) * self.size
        canvas_sizes = self.images.image_size * (1 + is_mosaic)
        origins = centers - zooms * canvas_sizes[:, None] / 2
        if config.crop:  # map the crop point to the center, as far as the image's edges allow
            margins = self.size - zooms * image_sizes[:, 0]
            origins = (centers - zooms * crop_points).clip(np.minimum(margins, 0), np.maximum(margins, 0))
            origins -= zooms * corners[:, 0]
        affine = AffineTransforms(canvas_sizes, zooms[:, 0], origins)
        return SampleParameters(
            project_tiles(image_indices, corners, image_sizes, affine, self.size),
            transform_seeds,
            1 + (2 * color_draws[:, :3] - 1) * (config.hue, config.saturation, config.value),
            color_draws[:, 3] < config.flip,
            *self._warp_objects(image_indices, is_used, corners, affine),
        )

    def render_sample(
        self, parameters: SampleParameters, row: int, out: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Write sample `row` to `out`, uint8 [size, size, 3]. Return its xyxy boxes [N, 4] and labels [N]."""
        objects = slice(*parameters.sample_indices.searchsorted([row, row + 1]))
        warp_tiles(parameters.tiles[row], self.images.read_rows, out)
        sample = out, parameters.boxes[objects], parameters.labels[objects]
        image, boxes, labels = self.transforms(sample, parameters.transform_seeds[row])
        scale_hsv(image, parameters.hsv_gains[row], out)
        if parameters.is_flipped[row]:
            cv2.flip(out, 1, out)
        return flip_boxes(boxes, parameters.is_flipped[row, None], self.size), labels

    def __call__(
        self, index: int, rng: Generator, out: np.ndarray, *, mosaic: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw the single sample `index`, and render it as `render_sample` does."""
        return self.render_sample(self.draw_parameters([index], [rng], mosaic), 0, out)

    def _resample_rare_object(self, image_index: int, rng: Generator) -> tuple[int, int | None]:
        """Return (`image_index`, None), or the image and object indices of a rare object that replaces it."""
        if self._resampling_cdf is not None and (draw := rng.random()) < self._resampling_cdf[-1]:
            object_index = int(self._resampling_cdf.searchsorted(draw, "right"))
            return int(self.offsets.searchsorted(object_index, "right")) - 1, object_index
        return image_index, None

    def _draw_crop_point(self, image_index: int, object_index: int | None, rng: Generator) -> Sequence[float]:
        """Return the center of `object_index` or of a random object, or a random point of an empty image."""
        start, end = self.offsets[image_index : image_index + 2].tolist()
        if start == end:
            return (rng.random(2) * self.images.image_sizes[image_index]).tolist()
        if object_index is None:
            object_index = start + int(rng.random() * (end - start))
        left, top, right, bottom = self.boxes[object_index].tolist()
        return (left + right) / 2, (top + bottom) / 2

    def _warp_objects(
        self, image_indices: np.ndarray, is_used: np.ndarray, corners: np.ndarray, affine: AffineTransforms
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        starts = self.offsets[image_indices]
        tile_indices, positions = expand_group_sizes(
            ((self.offsets[image_indices + 1] - starts) * is_used).ravel()
        )
        object_indices, sample_indices = (
            starts.ravel()[tile_indices] + positions,
            tile_indices // is_used.shape[1],
        )
        # `take` gathers rows several times as fast as indexing.
        canvas_boxes = self.boxes.take(object_indices, 0) + np.tile(corners, 2).reshape(-1, 4).take(
            tile_indices, 0
        )
        box_affine = AffineTransforms(*(column.take(sample_indices, 0) for column in affine))
        boxes, keep_mask = warp_boxes(canvas_boxes, box_affine, self.size)
        return boxes.compress(keep_mask, 0), self.labels[object_indices[keep_mask]], sample_indices[keep_mask]
