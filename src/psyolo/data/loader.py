"""Training batches. A sample depends only on the seed, the epoch and its index."""

import gc
import itertools
import math
import multiprocessing
import os
import signal
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from psyolo.data.augmenter import Augmenter, SampleParameters
from psyolo.errors import UserError
from psyolo.structures import Batch, Targets
from psyolo.utils.distributed import SINGLE_PROCESS, DistributedContext

_ORDER_STREAM, _SAMPLE_STREAM = 0, 1  # independent random streams from one seed
_MIN_TARGET_BUCKET = 1024

_BatchRequest = tuple[int, Sequence[int], bool]  # the arguments of `load_batch`


class BatchLoader(ABC):
    """The order of samples. `batch_size` is global, and each rank loads its shard of a batch."""

    worker_count = 0

    def __init__(
        self, augmenter: Augmenter, batch_size: int, seed: int, epochs: int, distributed: DistributedContext
    ) -> None:
        self.augmenter, self.batch_size, self.seed, self.epochs = augmenter, batch_size, seed, epochs
        self.distributed = distributed
        self.batches_per_epoch = math.ceil(len(augmenter) / batch_size)

    @abstractmethod
    def load_images(self) -> None:
        """Decode the images, before the first batch. Raises UserError for a corrupt one."""

    @abstractmethod
    def load_batch(self, epoch: int, indices: Sequence[int], mosaic: bool = True) -> Batch:
        """Return the samples `indices` as augmented in `epoch`. `mosaic=False` disables mosaic."""

    def iterate_batches(
        self, start_epoch: int, get_schedule_epoch: Callable[[int], float] = float
    ) -> Generator[Batch, None, None]:
        """Yield the batches of all epochs from `start_epoch` on.

        `get_schedule_epoch` maps an epoch to its position from 0 to `epochs`, which decides when mosaic and
        the iteration end. It differs from the identity only under a time budget.
        """
        for request in self._iterate_requests(start_epoch, get_schedule_epoch):
            yield self.load_batch(*request)

    def draw_parameters(self, epoch: int, indices: Sequence[int], mosaic: bool) -> SampleParameters:
        """Return the parameters of the samples `indices` in `epoch`. `mosaic=False` disables mosaic."""
        rngs = [np.random.default_rng([self.seed, _SAMPLE_STREAM, epoch, index]) for index in indices]
        return self.augmenter.draw_parameters(indices, rngs, mosaic)

    def _iterate_requests(
        self, start_epoch: int, get_schedule_epoch: Callable[[int], float]
    ) -> Iterator[_BatchRequest]:
        """Yield the epoch, this rank's sample indices and the mosaic switch of each batch."""
        # Negative in a run shorter than `close_mosaic`, which then keeps mosaic to the end.
        mosaic_end = self.epochs - self.augmenter.config.close_mosaic
        for epoch in itertools.count(start_epoch):
            if get_schedule_epoch(epoch) >= self.epochs:
                return
            order = np.random.default_rng([self.seed, _ORDER_STREAM, epoch]).permutation(len(self.augmenter))
            for indices in itertools.batched(order.tolist(), self.batch_size):
                is_mosaic_closed = 0 <= mosaic_end <= get_schedule_epoch(epoch)
                yield epoch, self.distributed.shard_items(indices), not is_mosaic_closed


class HostBatchLoader(BatchLoader, Dataset[Batch | UserError]):
    """Renders samples on the CPU, in `worker_count` processes that prefetch across epochs."""

    def __init__(
        self,
        augmenter: Augmenter,
        batch_size: int,
        seed: int,
        epochs: int,
        worker_count: int = 0,
        pin_memory: bool = False,
        distributed: DistributedContext = SINGLE_PROCESS,
    ) -> None:
        super().__init__(augmenter, batch_size, seed, epochs, distributed)
        self.worker_count, self.pin_memory = worker_count, pin_memory

    def load_images(self) -> None:
        self.augmenter.images.populate_cache()

    def load_batch(self, epoch: int, indices: Sequence[int], mosaic: bool = True) -> Batch:
        parameters = self.draw_parameters(epoch, indices, mosaic)
        images = np.empty((len(indices), self.augmenter.size, self.augmenter.size, 3), np.uint8)
        objects = [self.augmenter.render_sample(parameters, row, image) for row, image in enumerate(images)]
        return make_batch(images, objects)

    def iterate_batches(
        self, start_epoch: int, get_schedule_epoch: Callable[[int], float] = float
    ) -> Generator[Batch, None, None]:
        # Fork server workers would each copy the annotations, and would outlive a killed parent.
        start_method = multiprocessing.get_start_method().replace("forkserver", "fork")
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=self._iterate_requests(start_epoch, get_schedule_epoch),
            num_workers=self.worker_count,
            pin_memory=self.pin_memory,
            multiprocessing_context=start_method if self.worker_count else None,
            worker_init_fn=_initialize_worker,
            generator=torch.Generator(),  # otherwise the DataLoader advances the global generator
        )
        iterator = iter(loader)
        try:
            for batch in iterator:
                if isinstance(batch, UserError):
                    raise batch
                yield batch
        except (ConnectionError, EOFError) as error:
            if not self.worker_count:
                raise
            # Shared memory handles arrive through a socket, which closes when the worker exits.
            raise ChildProcessError("A loader worker died.") from error
        finally:
            if self.worker_count:  # a stored traceback, as in a notebook, would keep the workers alive
                iterator._shutdown_workers()  # type: ignore[attr-defined]

    def __getitem__(self, request: _BatchRequest) -> Batch | UserError:
        try:
            batch = self.load_batch(*request)
            # If the queue's feeder thread allocated the shared memory, a failure there would hang the run.
            return batch.share_memory() if get_worker_info() else batch
        except UserError as error:
            return error  # the DataLoader would add the worker's traceback to a raised error's message


def make_batch(images: np.ndarray, objects: Sequence[tuple[np.ndarray, np.ndarray]]) -> Batch:
    """Collate uint8 `images` [B, H, W, 3] and each image's pixel xyxy boxes [N, 4] and labels [N]."""
    boxes, labels = map(np.concatenate, zip((np.zeros((0, 4)), np.zeros(0)), *objects, strict=True))
    image_indices = np.repeat(np.arange(len(objects)), [len(image_labels) for _, image_labels in objects])
    return Batch(torch.from_numpy(images), make_targets(boxes, labels, image_indices))


def make_targets(
    boxes: np.ndarray, labels: np.ndarray, image_indices: np.ndarray, min_count: int = 0
) -> Targets:
    """Pad the columns to a power of two from `min_count` up, so that compiled code sees few shapes."""
    count = len(labels)
    bucket_size = max(_MIN_TARGET_BUCKET, 1 << (max(count, min_count) - 1).bit_length())
    padded_boxes, integers = np.zeros((bucket_size, 4), np.float32), np.zeros((2, bucket_size), np.int64)
    padded_boxes[:count], integers[:, :count] = boxes, (labels, image_indices)
    padded_boxes[count:, 2:] = 1  # zero-area padding would give NaN
    return Targets(*map(torch.from_numpy, (padded_boxes, *integers, np.arange(bucket_size) < count)))


def _initialize_worker(worker_id: int) -> None:
    gc.freeze()  # a forked process cannot run the destructors of its parent's CUDA objects
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C and stops its workers
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    # PyTorch's watchdog takes seconds, and misses a parent that is killed while its workers start.
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
