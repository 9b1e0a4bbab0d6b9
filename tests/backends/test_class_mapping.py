import pytest
import torch

from psyolo.backends.class_mapping import ClassMappedBackend
from psyolo.errors import UserError
from tests.support.inference import StubBackend, make_metadata


@pytest.fixture
def backend():
    metadata = make_metadata(class_names=("Car", "van", "people", "bus"))
    return StubBackend(lambda image: ([[0, 0, 8, 8]], [[0.25, 0.5, 0.125, 1]]), metadata)


def test_merged_class_gets_maximum_score_in_dataset_order(backend):
    mapped_backend = ClassMappedBackend(backend, {"car": "vehicle", "van": "vehicle"}, ["People", "vehicle"])
    assert mapped_backend(torch.zeros(1, 32, 32, 3)).scores.tolist() == [[[0.125, 0.5]]]


def test_dataset_class_without_counterpart_is_rejected(backend):
    with pytest.raises(UserError, match="the dataset also has boat"):
        ClassMappedBackend(backend, {"van": "car"}, ["car", "boat"])
