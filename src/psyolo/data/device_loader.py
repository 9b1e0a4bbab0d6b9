"""Training batches rendered on the GPU, from images that stay in its memory."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from psyolo.data.augmenter import Augmenter
from psyolo.data.config import TRANSFORMS, AugmentConfig
from psyolo.data.loader import BatchLoader, make_targets
from psyolo.data.transforms.device import DEVICE_TRANSFORMS, scale_hsv_and_flip, warp_tiles
from psyolo.data.transforms.geometric import flip_boxes
from psyolo.structures import Batch, Targets
from psyolo.utils.distributed import SINGLE_PROCESS, DistributedContext


def list_host_transforms(config: AugmentConfig) -> list[str]:
    """Return the enabled transforms that have no device version. A custom one shadows a built-in name."""
    device_names = DEVICE_TRANSFORMS.keys() - TRANSFORMS.factories.keys()
    return [
        name for name, probability in config.transforms.items() if probability and name not in device_names
    ]


class DeviceBatchLoader(BatchLoader):
    """Yields the samples of HostBatchLoader to within rounding, without workers or synchronization.

    The host only draws a few numbers per sample and maps the boxes, while the GPU runs earlier steps. It thus
    knows each batch's exact number of targets, and no box is dropped to fit a fixed shape.
    """

    def __init__(
        self,
        augmenter: Augmenter,
        batch_size: int,
        seed: int,
        epochs: int,
        device: torch.device,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        super().__init__(augmenter, batch_size, seed, epochs, distributed)
        self.device = device
        self._warp_tiles: Callable[..., Tensor] = warp_tiles
        self._scale_hsv_and_flip: Callable[..., Tensor] = scale_hsv_and_flip
        self._target_capacity = 0

    def compile(self, backend: str = "inductor") -> None:
        """Fuse the rendering of a full batch into two kernels."""
        self._warp_tiles = torch.compile(warp_tiles, fullgraph=True, dynamic=False, backend=backend)
        self._scale_hsv_and_flip = torch.compile(
            scale_hsv_and_flip, fullgraph=True, dynamic=False, backend=backend
        )

    def load_images(self) -> None:
        """Decode every image into one flat tensor on the device."""
        images, sizes = self.augmenter.images, self.augmenter.images.image_sizes
        ends = sizes.prod(1).cumsum()
        table = np.column_stack([ends - sizes.prod(1), sizes])
        self._image_table = torch.from_numpy(table).to(self.device)
        self._pixels = torch.empty(int(ends[-1]), 3, dtype=torch.uint8, device=self.device)

        def upload_image(index: int) -> None:
            self._pixels[table[index, 0] : ends[index]].copy_(torch.from_numpy(images[index]).view(-1, 3))

        executor = ThreadPoolExecutor(images.count_decoding_threads())
        try:
            results = executor.map(upload_image, range(len(sizes)))
            list(tqdm(results, "Decoding images", len(sizes), leave=False, disable=None, delay=1))
        finally:
            executor.shutdown(cancel_futures=True)

    def load_batch(self, epoch: int, indices: Sequence[int], mosaic: bool = True) -> Batch:
        """Return images on the device, and targets on the host, where the criterion counts its candidates."""
        parameters, augmenter = self.draw_parameters(epoch, indices, mosaic), self.augmenter
        # An epoch's smaller last batch runs eagerly, which avoids compiling twice.
        is_full_batch = len(indices) == len(self.distributed.shard_items(range(self.batch_size)))
        warp = self._warp_tiles if is_full_batch else warp_tiles
        images = warp(self._pixels, self._image_table, self._upload_array(parameters.tiles), augmenter.size)
        for row, seeds in enumerate(parameters.transform_seeds):
            for name, seed in seeds.items():
                images[row] = DEVICE_TRANSFORMS[name](
                    images[row], augmenter.transforms.draw_arguments(name, seed)
                )
        colors = self._upload_array(np.column_stack([parameters.hsv_gains, parameters.is_flipped]))
        images = (self._scale_hsv_and_flip if is_full_batch else scale_hsv_and_flip)(images, colors)

        if len(parameters.labels) > self._target_capacity:  # with headroom, so that the shape rarely changes
            self._target_capacity = 2 * len(parameters.labels)
        boxes = flip_boxes(parameters.boxes, parameters.is_flipped[parameters.sample_indices], augmenter.size)
        targets = make_targets(boxes, parameters.labels, parameters.sample_indices, self._target_capacity)
        if self.device.type == "cuda":
            targets = Targets(*(column.pin_memory() for column in vars(targets).values()))
        return Batch(images, targets)

    def _upload_array(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values.astype(np.float32))
        # A copy from pageable memory would wait for all queued steps.
        return (
            tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor
        )
