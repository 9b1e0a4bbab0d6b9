import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from psyolo.checkpoint.training_state import StepCounters
from psyolo.data.loader import make_batch
from psyolo.models.architectures.dense import normalize_images
from tests.support.train_steps import HYPERPARAMETERS, load_batches, make_train_step


def test_updates_equal_reference_sgd_with_clipping_and_ema(synthetic_dataset):
    batches = load_batches(synthetic_dataset, epochs=2, image_size=64)
    train_step = make_train_step(batch_size=24, weight_decay=0.5, ema_ramp=2)
    reference, criterion = copy.deepcopy(train_step.model), train_step.criterion
    velocities = dict.fromkeys(dict(reference.named_parameters()), 0)
    expected_ema = copy.deepcopy(reference.state_dict())
    for update_count, update_batches in enumerate([batches[:2], batches[2:]], 1):
        reference.load_state_dict(train_step.model.state_dict())  # rounding would change some assignments
        reference.zero_grad()
        for batch in update_batches:
            train_step.step(batch, replace(HYPERPARAMETERS, accumulation_steps=2))
            output = reference(normalize_images(batch.images))
            losses = criterion(output, batch.targets, criterion.compute_capacity(batch)).losses
            (sum(losses.values()) * len(batch.images)).backward()
        norm = math.sqrt(sum(parameter.grad.square().sum() for parameter in reference.parameters()))
        assert norm > 10  # so that clipping applies
        for name, parameter in reference.named_parameters():
            weight_decay = 0 if name.endswith(("bias", "norm.weight")) else 0.5 * 24 * 3 / 64
            gradient = parameter.grad * 10 / norm + weight_decay * parameter.data
            velocities[name] = 0.9 * velocities[name] + gradient
            parameter.data -= (0.03 if name.endswith("bias") else 0.01) * (gradient + 0.9 * velocities[name])
        decay = 0.9999 * (1 - math.exp(-update_count / 2))
        for name, tensor in reference.state_dict().items():
            if tensor.is_floating_point():
                expected_ema[name] = decay * expected_ema[name] + (1 - decay) * tensor
        tolerances = {"atol": 1e-6, "rtol": 1e-5}
        torch.testing.assert_close(train_step.model.state_dict(), reference.state_dict(), **tolerances)
        torch.testing.assert_close(train_step.ema.model.state_dict(), expected_ema, **tolerances)


class SynchronizationRecorder(TorchDispatchMode):
    """Records each operator, and whether it would synchronize a GPU with the host."""

    def __init__(self):
        super().__init__()
        self.synchronizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        causes = set(operator.tags) & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if operator is torch.ops.aten.index.Tensor:  # tagged, but only a mask gives it a dynamic shape
            causes = [index for index in args[1] if index is not None and index.dtype == torch.bool]
        self.synchronizes[str(operator)] = self.synchronizes.get(str(operator), False) or bool(causes)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("config_name", ["ps-yolo-n", "yolo11-n"])
def test_step_has_no_synchronizing_operator(config_name, monkeypatch):
    train_step = make_train_step(config_name, precision="bf16")
    batch = make_batch(np.zeros((1, 64, 64, 3), np.uint8), [(np.float32([[8, 8, 30, 30]]), np.array([1]))])
    # The capacity is computed from host tensors, which the recorder cannot distinguish on a CPU.
    capacity = train_step.criterion.compute_capacity(batch)
    monkeypatch.setattr(train_step.criterion, "compute_capacity", lambda batch: capacity)
    with SynchronizationRecorder() as recorder:
        losses = train_step.step(batch, HYPERPARAMETERS)
    assert {name: loss.shape for name, loss in losses.items()} == {"box": (), "class": (), "dfl": ()}
    assert {"aten._fused_sgd_.tensor_lr", "aten._foreach_add_.List"} <= recorder.synchronizes.keys()
    assert [operator for operator, synchronizes in recorder.synchronizes.items() if synchronizes] == []


@pytest.mark.parametrize(("saved_scaler", "expected_gradient"), [({}, 1), ({"scale": 1024.0}, 0)])
def test_load_counters_discards_gradients_only_if_loss_scaling_changed(saved_scaler, expected_gradient):
    train_step = make_train_step()
    gradient = next(iter(train_step.trainable_parameters.values())).grad.fill_(1)
    train_step.load_counters(StepCounters(updates=7, pending_batches=1, scaler=saved_scaler))
    assert train_step.get_counters() == StepCounters(7, 1, {})
    assert gradient.unique().tolist() == [expected_gradient]
