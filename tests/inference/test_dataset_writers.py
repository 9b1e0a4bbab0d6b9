import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from psyolo.data.formats.discovery import open_dataset
from psyolo.data.image_io import read_image
from psyolo.inference.output_directory import OutputDirectory
from psyolo.inference.sources import read_files
from psyolo.structures import Detections
from tests.support.inference import make_metadata, write_video

BOX, CLASS_NAMES = [8, 4, 24, 12], ("car", "piéton: yes")


@pytest.fixture
def paths(tmp_path):
    """Files that each show a white BOX on 64x32 black pixels, except for the video."""
    image = np.zeros((32, 64, 3), np.uint8)
    image[4:12, 8:24] = 255
    paths = [tmp_path / "in" / name for name in ("a/x.jpg", "b/x.JPG", "vol é 1.png", "pages.tif", "v.mkv")]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(image).save(paths[0], quality=90)
    Image.fromarray(np.rot90(image)).save(paths[1], exif=exif, quality=90)
    Image.fromarray(image[..., 0] * np.uint16(257)).save(paths[2])
    tifffile.imwrite(paths[3], np.stack([image, image]), photometric="rgb")
    write_video(paths[4], 2, (64, 32))
    return paths


def write_dataset(paths, directory, format_name):
    detections = Detections(np.array([BOX], np.float32), np.array([0.5], np.float32), np.array([1]))
    metadata = make_metadata(class_names=CLASS_NAMES)
    with OutputDirectory(directory, [format_name], paths, metadata) as output:
        for frame in read_files(paths, (0, 65535)):
            output.write(frame, detections[:0] if frame.timestamp is not None else detections)


@pytest.mark.parametrize("format_name", ["coco", "yolo"])
def test_dataset_is_read_back_with_boxes_on_their_objects(paths, tmp_path, format_name):
    write_dataset(paths, tmp_path / "out", format_name)
    split = open_dataset(tmp_path / "out" / format_name).read_split("train")
    assert (len(split), tuple(split.class_names), split.labels.tolist()) == (7, CLASS_NAMES, [1] * 5)
    np.testing.assert_allclose(split.boxes, [BOX] * 5, atol=0.01)
    for index in split.compute_image_indices().tolist():
        rows, columns = np.nonzero(read_image(split.get_image_path(index))[..., 0] > 128)
        assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == BOX
    assert paths[0].read_bytes() in [path.read_bytes() for path in split.iterate_image_paths()]
