"""Letterboxing on a GPU, in two steps so that one batch is staged while another is on the device."""

import itertools
from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from psyolo.data.image_io import PAD_VALUE
from psyolo.inference.preprocessing import Letterbox


def stage_images(
    images: Sequence[np.ndarray], letterboxes: Sequence[Letterbox], device: torch.device, max_pixels: int
) -> list[tuple[Tensor, Letterbox]]:
    """Copy each run of images with equal letterboxes into one host tensor, which is pinned for CUDA.

    An image of more than `max_pixels` is resized first.
    """
    stacks = []
    for letterbox, pairs in itertools.groupby(zip(letterboxes, images, strict=True), lambda pair: pair[0]):
        run = [image for _, image in pairs]
        if letterbox.original_size[0] * letterbox.original_size[1] > max_pixels:
            run = [cv2.resize(image, letterbox.resized_size) for image in run]
        stack = torch.empty(len(run), *run[0].shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
        np.stack(run, out=stack.numpy())
        stacks.append((stack, letterbox))
    return stacks


def letterbox_on_device(
    stacks: Sequence[tuple[Tensor, Letterbox]], batch_size: int, device: torch.device
) -> Tensor:
    """Do `apply_letterboxes` on `device`, to within one gray value and without synchronization.

    `stacks` is from `stage_images`. Blank images fill the batch up to `batch_size`.
    """
    shape, start = (batch_size, *stacks[0][1].padded_size[::-1], 3), 0
    batch = torch.full(shape, PAD_VALUE, dtype=torch.uint8, device=device)
    for stack, letterbox in stacks:
        images, (width, height) = stack.to(device, non_blocking=True), letterbox.resized_size
        if images.shape[1:3] != (height, width):
            images = functional.interpolate(
                images.permute(0, 3, 1, 2).float(), (height, width), mode="bilinear"
            )
            images = images.round_().permute(0, 2, 3, 1)
        batch[start : start + len(stack), *letterbox.region] = images
        start += len(stack)
    return batch
