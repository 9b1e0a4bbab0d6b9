import shutil

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from psyolo.errors import UserError
from psyolo.inference.sources import iterate_frames


@pytest.fixture
def image_directory(synthetic_dataset, tmp_path):
    return shutil.copytree(synthetic_dataset / "VisDrone2019-DET-val" / "images", tmp_path / "images")


def test_iterate_frames_yields_same_pixels_for_every_input_type(tmp_path):
    stored_pixels = np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8)
    path, exif = tmp_path / "rotated.png", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(stored_pixels).save(path, exif=exif)
    array = np.rot90(stored_pixels, -1).copy()
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    sources = [path, str(path), array, array[None], Image.open(path), tensor, tensor[None] / 255, [[array]]]
    frames = list(iterate_frames(sources, None))
    assert [frame.path for frame in frames] == [path] * 2 + [None] * 6
    np.testing.assert_array_equal([frame.image for frame in frames], [array] * 8)


@pytest.mark.parametrize(
    ("image", "message"),
    [(torch.full((3, 8, 8), 255.0), "from 0 to 1"), (np.zeros((8, 8, 3)), "uint8 or uint16 array")],
)
def test_iterate_frames_rejects_float_image_of_unknown_scale(image, message):
    with pytest.raises(UserError, match=message):
        list(iterate_frames(image, None))


def test_iterate_frames_skips_unreadable_file_unless_named(image_directory, caplog):
    (image_directory / "scene_0001.jpg").write_bytes(b"no image")
    (image_directory / "._scene_0002.jpg").write_bytes(b"")
    for source in (image_directory, f"{image_directory.parent}/**/scene_*"):
        assert [frame.path.stem[-1] for frame in iterate_frames(source, None)] == ["0", "2", "3"]
    assert "scene_0001.jpg is not a readable image" in caplog.text
    with pytest.raises(UserError, match="not a readable image"):
        list(iterate_frames([image_directory / "scene_0001.jpg"], None))


def test_directory_scan_reads_other_image_formats_and_counts_skipped_files(tmp_path, caplog):
    caplog.set_level("INFO")
    for name in ("a.jpg", "b.jp2", "c.avif", "d.JFIF"):
        Image.new("RGB", (64, 48), (200, 100, 0)).save(tmp_path / name)
    for name in ("a.srt", "b.SRT", "notes", ".DS_Store"):
        (tmp_path / name).write_text("text")
    (tmp_path / "flight2").mkdir()
    colors = [frame.image[0, 0] for frame in iterate_frames(tmp_path, None)]
    np.testing.assert_allclose(colors, [(200, 100, 0)] * 4, atol=3)
    assert "Skipped 3 files without an image or video suffix (2 .srt, 1 without a suffix)" in caplog.text
    assert "Skipped 1 subdirectory" in caplog.text


def test_named_image_with_unknown_suffix_is_a_still_image(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "image.dat", "PNG")
    assert [frame.frame_index for frame in iterate_frames(tmp_path / "image.dat", None)] == [None]
