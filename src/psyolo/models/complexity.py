"""Parameter and FLOP counts of a model, measured on a forward pass."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry
from torch.utils.module_tracker import ModuleTracker

from psyolo.models.architectures.base import DetectionModel
from psyolo.models.conv import fuse_batch_norm


@dataclass(frozen=True)
class ModelComplexity:
    parameters: int  # with BatchNorm fused into the convolutions
    gflops: float  # the paper's convention: twice the multiply-adds of the convolutions
    true_gflops: float  # includes matrix products


class _FlopCounter(TorchDispatchMode):
    """Counts with PyTorch's formulas. Its own FlopCounterMode imports torch._dynamo, which takes seconds."""

    def __init__(self, module_tracker: ModuleTracker) -> None:
        super().__init__()
        self.module_tracker = module_tracker
        self.flops: dict[str, Counter[Any]] = defaultdict(Counter)  # module path -> operator -> count

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, operator = kwargs or {}, function.overloadpacket
        output = function(*args, **kwargs)
        if operator in flop_registry:
            for path in self.module_tracker.parents:
                self.flops[path][operator] += flop_registry[operator](*args, **kwargs, out_val=output)
        return output


@torch.inference_mode(False)  # in which conv2d and linear would not decompose into the counted operators
def measure_complexity(model: DetectionModel, height: int, width: int) -> dict[str, ModelComplexity]:
    """Measure each backbone stage, "neck", "head" and "total" for one input of `height` × `width` pixels."""
    model = fuse_batch_norm(model)
    with ModuleTracker() as module_tracker, _FlopCounter(module_tracker) as counter, torch.no_grad():
        model(torch.zeros(1, 3, height, width))

    def measure_module(path: str) -> ModelComplexity:
        flops = counter.flops[f"{type(model).__name__}.{path}".rstrip(".")]
        parameter_count = sum(parameter.numel() for parameter in model.get_submodule(path).parameters())
        convolution_flops = flops[torch.ops.aten.convolution]
        return ModelComplexity(parameter_count, convolution_flops / 1e9, flops.total() / 1e9)

    paths = {name: f"backbone.{name}" for name, _ in model.backbone.named_children()}
    paths |= {"neck": "neck", "head": "head", "total": ""}
    return {name: measure_module(path) for name, path in paths.items()}
