"""Muon, and the parameter groups and schedule of the fast recipe that uses it."""

import pytest
import torch
from torch import nn

import psyolo
from psyolo.models.build import build_model
from psyolo.optim.build import build_optimizers, set_hyperparameters
from psyolo.optim.muon import Muon
from psyolo.optim.scheduler import Scheduler

# As matrices: wide, tall and square. The two of equal shape are not adjacent.
KERNEL_SHAPES = [(8, 4, 3, 3), (24, 6, 1, 1), (8, 4, 3, 3), (16, 16, 1, 1)]
LR, WEIGHT_DECAY, MOMENTUM = 0.02, 0.3, 0.9

BATCH_SIZES = {"train.batch_size": 24, "train.nominal_batch_size": 24}


class SvdMuon:
    """Newton-Schulz iteration preserves the singular vectors and applies a polynomial to the values."""

    def __init__(self, matrices, lr, weight_decay, momentum):
        self.velocities = dict.fromkeys(matrices, 0)
        self.lr, self.weight_decay, self.momentum = lr, weight_decay, momentum

    def step(self):
        for matrix in self.velocities:
            self.velocities[matrix] = self.momentum * self.velocities[matrix] + matrix.grad
            gradient = (matrix.grad + self.momentum * self.velocities[matrix]).double()
            left, values, right = torch.linalg.svd(gradient / gradient.norm(), full_matrices=False)
            for _ in range(5):
                values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
            scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
            matrix.data -= self.lr * (self.weight_decay * matrix.data + scale * left * values @ right)


@pytest.mark.parametrize(
    ("reference_class", "dtype", "tolerance"),
    [(SvdMuon, torch.float32, 1e-4), (torch.optim.Muon, torch.bfloat16, 0.05)],
)
def test_muon_matches_reference_optimizer(reference_class, dtype, tolerance):
    torch.manual_seed(0)
    initial_values = [torch.randn(shape) / 4 for shape in KERNEL_SHAPES]
    kernels = [nn.Parameter(value.clone(memory_format=torch.channels_last)) for value in initial_values]
    matrices = [nn.Parameter(value.flatten(1).clone()) for value in initial_values]
    optimizer = Muon(kernels, WEIGHT_DECAY, MOMENTUM, dtype)
    optimizer.param_groups[0]["lr"] = LR
    reference_optimizer = reference_class(matrices, LR, WEIGHT_DECAY, MOMENTUM)
    for _ in range(4):
        for kernel, matrix in zip(kernels, matrices, strict=True):
            kernel.grad = torch.randn_like(kernel)
            matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step()
        reference_optimizer.step()
    for initial_value, kernel, matrix in zip(initial_values, kernels, matrices, strict=True):
        assert (kernel.flatten(1) - matrix).norm() < tolerance * (matrix - initial_value.flatten(1)).norm()


def test_hidden_kernels_get_muon_lr_and_other_parameters_get_adam():
    overrides = {"train.learning_rate": 0.003, "train.muon_lr": 0.05} | BATCH_SIZES
    experiment = psyolo.override(psyolo.get_config("ps-yolo-n-fast"), overrides)
    model = build_model(experiment.model, 10).to(memory_format=torch.channels_last)
    hyperparameters = Scheduler(experiment.train, 100).compute_hyperparameters(1000)
    names, assignments = {parameter: name for name, parameter in model.named_parameters()}, []
    for optimizer in build_optimizers(model, experiment.train, torch.float32):
        set_hyperparameters(optimizer, hyperparameters, experiment.train)
        for group in optimizer.param_groups:
            settings = type(optimizer), round(float(group["lr"]), 7)
            assignments += [(names[parameter], settings) for parameter in group["params"]]
    assert sorted(name for name, _ in assignments) == sorted(names.values())
    for name in ("backbone.stem.0.conv.weight", "head.shared.1.conv.weight"):
        assert dict(assignments)[name] == (Muon, 0.05)
    for name in ("head.classes.weight", "head.distances.bias", "head.shared.0.conv.weight", "head.scales"):
        assert dict(assignments)[name] == (torch.optim.Adam, 0.003)


@pytest.mark.parametrize(
    ("step", "expected_lr"), [(0, 0), (30, 0.002), (60, 0.004), (3000, 0.004), (6535, 0.00198), (10_000, 0)]
)
def test_fast_schedule_warms_up_holds_and_decays_to_zero(step, expected_lr):
    config = psyolo.override(psyolo.get_config("ps-yolo-n-fast"), BATCH_SIZES).train
    actual = Scheduler(config, 100).compute_hyperparameters(step)
    assert (actual.lr, actual.bias_lr, actual.accumulation_steps) == pytest.approx(
        (expected_lr, expected_lr, 1)
    )
