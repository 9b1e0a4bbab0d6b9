import numpy as np
import pytest

from psyolo.data.formats.discovery import read_split
from psyolo.data.image_cache import ImageCache
from psyolo.errors import UserError
from psyolo.inference.validation import predict_split
from tests.support.inference import make_stub_predictor


@pytest.fixture
def images(synthetic_dataset):
    return ImageCache(read_split(synthetic_dataset, "val"), 96)


def predict_every_class(image):
    """Return one box, whose scores decrease with the label."""
    return [[20, 20, 40, 40]], [np.linspace(0.9, 0.1, 10)]


def test_predict_split_matches_classes_by_name(images):
    class_names = [name.upper() for name in reversed(images.split.class_names)]
    results = predict_split(make_stub_predictor(predict_every_class, class_names, 96), images)
    assert [result.labels.tolist() for result in results] == [list(range(9, -1, -1))] * 4


def test_predict_split_rejects_other_classes(images):
    predictor = make_stub_predictor(predict_every_class, ["boat", *images.split.class_names[1:]], 96)
    with pytest.raises(UserError, match="the dataset's classes are"):
        predict_split(predictor, images)
