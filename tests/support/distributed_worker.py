"""The script of each rank in test_ranks.py: WEIGHTS DATASET_ROOT OUTPUT_DIRECTORY

Starting ranks is slow, so one job runs every scenario: evaluation and gradients, saved as rank-N.pt;
a complete run in `complete`; and a run in `preempted`, during whose third epoch torchrun gets SIGTERM.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # run as a script, it cannot import `tests`

import psyolo
from psyolo.config.experiment import TrainConfig
from psyolo.data.image_cache import ImageCache
from psyolo.data.loader import make_batch
from psyolo.losses.build import build_criterion
from psyolo.models.build import build_model
from psyolo.training.initialization import initialize_box_biases
from psyolo.training.step import TrainStep
from psyolo.utils.distributed import SINGLE_PROCESS, init_distributed
from tests.support.factories import make_random_boxes, run_cli
from tests.support.fault_injection import wait_for_signal
from tests.support.processes import make_train_arguments, patch_nth_call

# The box count of each image, in each batch before an update. Rank 1 gets the images with odd indices.
GRADIENT_CASES = {
    "even shards": [[9, 2, 5, 1]],
    "uneven shards": [[3, 9, 4]],
    "rank without boxes": [[9, 0, 5, 0]],
    "rank without images": [[9]],
    "no boxes": [[0, 0]],
    "accumulated batches": [[9, 2, 5, 1], [3, 9, 4]],
}


def build_model_and_criterion():
    """Return a model in eval mode, so that BatchNorm does not depend on the shard, and its criterion."""
    experiment = psyolo.get_config("ps-yolo-n")
    torch.manual_seed(0)
    model = build_model(experiment.model, 3).eval()
    initialize_box_biases(model, "small")
    return model, build_criterion(experiment.loss, model, 9)


def make_batch_shard(box_counts, distributed=SINGLE_PROCESS):
    rng = np.random.default_rng(box_counts)
    images = rng.integers(256, size=(len(box_counts), 64, 64, 3), dtype=np.uint8)
    objects = [
        (make_random_boxes(rng, count, 40, 10, 24), rng.integers(3, size=count)) for count in box_counts
    ]
    indices = list(distributed.shard_items(range(len(box_counts))))
    return make_batch(images[indices], [objects[index] for index in indices])


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def compute_gradient_cases(distributed):
    """Yield the name of each case with its losses per batch and its accumulated gradients."""
    config = TrainConfig(batch_size=4, precision="fp32")
    train_step = TrainStep(*build_model_and_criterion(), config, torch.device("cpu"), distributed)
    train_step.model.eval()
    for name, batches in GRADIENT_CASES.items():
        train_step.model.zero_grad(set_to_none=False)
        losses = []
        for box_counts in batches:
            local_losses = train_step.accumulate_gradients(make_batch_shard(box_counts, distributed))
            losses.append(distributed.all_reduce_mean(torch.stack(list(local_losses.values()))))
        yield name, (losses, flatten_gradients(train_step.model))


def evaluate_and_record_reads(weights, dataset_root):
    """Return the metrics, and the indices of the images that this process read."""
    image_indices, get_image = [], ImageCache.__getitem__

    def record_read(image_cache, index):
        image_indices.append(index)
        return get_image(image_cache, index)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ImageCache, "__getitem__", record_read)
        return psyolo.evaluate(weights, dataset_root, device="cpu", min_score=0), image_indices


def preempt_torchrun(distributed):
    if distributed.is_main_process:
        os.kill(os.getppid(), signal.SIGTERM)
        wait_for_signal()


def run_scenarios(weights, dataset_root, output_directory):
    distributed = init_distributed()
    results = dict(compute_gradient_cases(distributed))
    results["evaluation"] = evaluate_and_record_reads(weights, dataset_root)
    torch.save(results, output_directory / f"rank-{distributed.rank}.pt")
    run_cli(*make_train_arguments(dataset_root, output_directory / "complete"))
    patch_nth_call(pytest.MonkeyPatch(), TrainStep, "step", 8, lambda: preempt_torchrun(distributed))
    run_cli(*make_train_arguments(dataset_root, output_directory / "preempted"))


if __name__ == "__main__":
    run_scenarios(*map(Path, sys.argv[1:]))
