from types import SimpleNamespace

import pytest

from psyolo.ops.box_coders import DEFAULT_BOX_CODER
from psyolo.training.initialization import warn_of_large_objects
from tests.support.factories import make_annotations, make_split


@pytest.mark.parametrize(
    ("image_size", "crop_size", "max_stride", "expected_limit"),
    [(1280, 256, 16, 256), (1280, None, 16, 480), (1280, None, 32, None), (400, 256, 16, None)],
)
def test_objects_longer_than_crop_or_box_range_log_warning(
    image_size, crop_size, max_stride, expected_limit, tmp_path, caplog
):
    split = make_split([tmp_path / "a.jpg"], [make_annotations([[0, 0, 200, 9], [0, 0, 9, 9]])], ["car"])
    model = SimpleNamespace(box_coder=DEFAULT_BOX_CODER, strides=(8, max_stride))
    warn_of_large_objects(split, image_size, crop_size, model)
    if expected_limit:
        assert f"50% of the objects are over {expected_limit} px" in caplog.text
    else:
        assert not caplog.text
