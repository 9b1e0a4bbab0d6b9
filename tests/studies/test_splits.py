import pytest

from psyolo import UserError
from psyolo.studies.splits import read_image_list, select_hardest_images
from tests.support.factories import make_annotations, make_split


@pytest.fixture
def split(tmp_path):
    """Images a to f, of which c is empty and e differs from d only in its occlusion."""
    counts_and_sizes = [(2, 50), (9, 5), (0, 1), (5, 20), (5, 20), (1, 60)]
    annotations = [
        make_annotations([[3 * index, 0, 3 * index + size, size] for index in range(count)])
        for count, size in counts_and_sizes
    ]
    split = make_split([tmp_path / f"{name}.jpg" for name in "abcdef"], annotations, ["object"])
    split.is_occluded[split.compute_image_indices() == 4] = True
    return split


def test_hardest_images_have_many_small_occluded_objects(split):
    assert select_hardest_images(split, 2).tolist() == [1, 4]
    assert select_hardest_images(split).tolist() == [0, 1, 3, 4, 5]


def test_image_list_accepts_spreadsheet_and_windows_syntax(split, tmp_path):
    (tmp_path / "list.txt").write_bytes(b'\xef\xbb\xbf"E.JPG",\r\n\r\nC:\\val\\images\\b.jpg\r\ne\r\n')
    assert read_image_list(split, tmp_path / "list.txt").tolist() == [1, 4]


def test_image_list_reports_line_of_unknown_image(split, tmp_path):
    (tmp_path / "list.txt").write_text("a\nz\n")
    with pytest.raises(UserError, match="line 2: "):
        read_image_list(split, tmp_path / "list.txt")
