import albumentations
import pytest

import psyolo
from psyolo.data.transforms.albumentations import TransformPipeline
from tests.support.augmentation import make_red_box_augmenter, make_sample


def test_custom_transform_runs_with_configured_probability(tmp_path):
    psyolo.register_transform("invert")(lambda: albumentations.InvertImg(p=0.01))
    augmenter = make_red_box_augmenter(tmp_path, [[0, 0, 9, 9]], transforms={"invert": 0.5})
    inverted_count = sum(make_sample(augmenter, seed)[0][64, 64, 0] == 255 for seed in range(100))
    assert 30 < inverted_count < 70


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("MotionBlurr", "Did you mean MotionBlur"),
        ("RandomScale", "RandomScale changes the image's size"),
        ("Resize", "Resize needs arguments"),
    ],
)
def test_invalid_transform_is_rejected_at_construction(name, message):
    with pytest.raises(psyolo.UserError, match=message):
        TransformPipeline({name: 0.001}, image_size=128)
