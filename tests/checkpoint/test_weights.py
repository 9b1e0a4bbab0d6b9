import pytest
import safetensors.torch
import torch

from psyolo.checkpoint.serialization import write_tensors
from psyolo.checkpoint.weights import Weights
from psyolo.errors import UserError
from tests.support.inference import make_metadata


@pytest.fixture
def weights():
    metadata = make_metadata(intensity_range=(10, 900), category_ids=range(10, 20), training={"epoch": 2})
    metadata = metadata.model_copy(
        update={"nms_iou": 0.4, "min_score": 0.31, "source_size_range": (640, 960)}
    )
    return Weights({"weight": torch.arange(6.0)}, metadata)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_read_returns_saved_tensors_and_metadata(weights, path):
    weights.save(path)
    assert Weights.read(path).metadata == weights.metadata
    torch.testing.assert_close(Weights.read(path).tensors, weights.tensors)


def test_read_rejects_foreign_and_truncated_files(weights, path, tmp_path):
    safetensors.torch.save_file(weights.tensors, tmp_path / "foreign.safetensors")
    weights.save(path)
    path.write_bytes(path.read_bytes()[:-9])
    for name in ("foreign.safetensors", path.name):
        with pytest.raises(UserError, match="not a psyolo weights file"):
            Weights.read(tmp_path / name)


@pytest.mark.parametrize("is_zip_file", [True, False])
def test_read_identifies_pytorch_pickle(tmp_path, is_zip_file):
    torch.save(
        {"model": torch.nn.Identity()}, tmp_path / "best.pt", _use_new_zipfile_serialization=is_zip_file
    )
    with pytest.raises(UserError, match=r"is a PyTorch pickle, such as an Ultralytics \.pt file"):
        Weights.read(tmp_path / "best.pt")


def test_read_rejects_resume_state(weights, path):
    write_tensors(path, "resume state", weights.tensors, {})
    with pytest.raises(UserError, match="contains resume state"):
        Weights.read(path)


def test_read_rejects_newer_format_version(weights, path):
    write_tensors(path, "weights", weights.tensors, weights.metadata.to_dict() | {"format_version": 99})
    with pytest.raises(UserError, match="format version 99"):
        Weights.read(path)


@pytest.mark.parametrize(
    "fields", [{"image_size": "large"}, {"preprocessing": {}}, {"model": {"scale": "xl"}}]
)
def test_read_rejects_invalid_metadata(weights, path, fields):
    write_tensors(path, "weights", weights.tensors, weights.metadata.to_dict() | fields)
    with pytest.raises(UserError, match=r"metadata in .*weights\.safetensors is corrupt"):
        Weights.read(path)


def test_build_model_rejects_mismatched_tensors(weights):
    with pytest.raises(UserError, match="do not match their model"):
        weights.build_model()
