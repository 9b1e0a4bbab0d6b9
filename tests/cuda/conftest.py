"""These tests are skipped without a GPU. PSYOLO_TEST_DEVICE=cpu runs them on the CPU, without CUDA graphs.

They use nothing from the other test directories, so `pytest tests/cuda --confcutdir=tests/cuda` needs only
pytest and psyolo's dependencies.
"""

import os

import pytest
import torch

from psyolo.data.synthetic import write_synthetic_dataset
from psyolo.utils.device import configure_training_device, resolve_device


@pytest.fixture(scope="session")
def device():
    name = os.environ.get("PSYOLO_TEST_DEVICE")
    if name is None and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")
    device = resolve_device(name or "cuda")
    configure_training_device(device)
    return device


@pytest.fixture(scope="session")
def dataset_root(device, tmp_path_factory):
    """A dataset of 16 train and 3 val images, with a temporary image cache."""
    root = tmp_path_factory.mktemp("cuda_scenes")
    write_synthetic_dataset(root, train_count=16, val_count=3)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cuda_cache")))
        yield root
