import pytest
import torch

from psyolo.config.experiment import TrainConfig
from psyolo.errors import UserError
from psyolo.training import build

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
PIXELS_PER_EPOCH = 6000 * 640**2  # 100 epochs make a long run


class CustomModule(torch.nn.Module):
    pass


@pytest.mark.parametrize(
    ("settings", "model_class", "device", "world_size", "expected"),
    [
        ({"epochs": 100}, torch.nn.Identity, CPU, 1, "off"),
        ({"epochs": 99}, torch.nn.Identity, CUDA, 1, "cuda-graphs"),
        ({"epochs": 100}, torch.nn.Identity, CUDA, 1, "inductor-cuda-graphs"),
        ({"epochs": 100, "minutes": 9}, torch.nn.Identity, CUDA, 1, "cuda-graphs"),
        ({"epochs": 100}, torch.nn.Identity, CUDA, 2, "on"),
        ({"epochs": 99}, CustomModule, CUDA, 1, "off"),
        ({"compile": "cuda-graphs"}, CustomModule, CUDA, 1, "cuda-graphs"),
    ],
)
def test_resolve_compile_mode_by_device_and_run_length(
    monkeypatch, settings, model_class, device, world_size, expected
):
    monkeypatch.setattr(build, "can_compile", lambda device: device.type == "cuda")
    config = TrainConfig(**settings)
    assert build.resolve_compile_mode(config, model_class(), PIXELS_PER_EPOCH, device, world_size) == expected


@pytest.mark.parametrize(("device", "world_size"), [(CPU, 1), (CUDA, 2)])
def test_cuda_graphs_without_single_cuda_process_are_rejected(device, world_size):
    with pytest.raises(UserError, match=r"`train\.compile` cuda-graphs needs a CUDA device"):
        build.resolve_compile_mode(
            TrainConfig(compile="cuda-graphs"), torch.nn.Identity(), 1, device, world_size
        )
