"""Collective operations among the processes that torchrun starts. A single process has world size 1."""

import atexit
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from psyolo.errors import UserError
from psyolo.utils.device import resolve_device
from psyolo.utils.launch import get_rank_and_world_size


@dataclass(frozen=True)
class DistributedContext:
    """All ranks must call the methods in the same order, except `shard_items` and `resolve_device`."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def shard_items[Value](self, items: Sequence[Value]) -> Sequence[Value]:
        """Return this rank's shard of `items`. Shards are not padded to equal length, so one can be empty."""
        return items[self.rank :: self.world_size]

    def resolve_device(self, name: str) -> torch.device:
        """Return the device for `name`. With several ranks, each selects the GPU of its local rank."""
        device = resolve_device(name)
        if self.world_size == 1 or device.type == "cpu":
            return device
        if device.index is not None:
            raise UserError(f"All ranks would use {name}. Pass cuda, and set CUDA_VISIBLE_DEVICES.")
        device = resolve_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
        return device

    def all_reduce_mean(self, tensor: Tensor) -> Tensor:
        """Return the mean of `tensor` over all ranks."""
        if self.world_size > 1:
            tensor = tensor / self.world_size
            dist.all_reduce(tensor)
        return tensor

    def all_gather_objects[Value](self, value: Value) -> list[Value]:
        """Return every rank's picklable `value`, in rank order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite `tensors` in place with those of rank 0."""
        for tensor in tensors if self.world_size > 1 else ():
            contiguous_tensor = tensor.contiguous()
            dist.broadcast(contiguous_tensor, 0)
            tensor.copy_(contiguous_tensor)

    def run_on_main_process[Value](self, function: Callable[[], Value]) -> Value:
        """Call `function` on rank 0 and broadcast the result. A UserError or OSError is raised on all."""
        if self.world_size == 1:
            return function()
        result: list[Any] = [None]
        if self.is_main_process:
            try:
                result[0] = function()
            except (UserError, OSError) as error:
                result[0] = error
        dist.broadcast_object_list(result)
        if isinstance(result[0], Exception):
            raise result[0]
        return result[0]


SINGLE_PROCESS = DistributedContext()


def init_distributed() -> DistributedContext:
    """Initialize the default process group if torchrun started several processes, and return the context."""
    context = DistributedContext(*get_rank_and_world_size())
    if context.world_size > 1 and not dist.is_initialized():
        use_nccl = torch.cuda.is_available() and dist.is_nccl_available()
        dist.init_process_group("cpu:gloo,cuda:nccl" if use_nccl else "gloo")
        # Keep the group until exit: a second group on torchrun's store would read the first one's keys.
        atexit.register(dist.destroy_process_group)
    return context
