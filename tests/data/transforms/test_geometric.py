import cv2
import numpy as np
import pytest

from psyolo.data.augmenter import Augmenter
from psyolo.data.config import AugmentConfig
from psyolo.data.image_cache import ImageCache
from psyolo.data.transforms.geometric import AffineTransforms, project_tiles, warp_tiles
from tests.support.augmentation import GEOMETRY_ONLY, make_red_box_augmenter, make_sample
from tests.support.factories import make_annotations, make_split

COMMON_BOX, RARE_BOX = [20, 30, 36, 44], [200, 110, 214, 128]  # too far apart to be in one crop


@pytest.mark.parametrize("seed", range(20))
def test_warp_tiles_equals_warp_of_whole_canvas(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.integers(32, 96, 2)
    images = rng.integers(256, size=(4, 40, 64, 3), dtype=np.uint8)
    corners = np.array([(x - 64 * (i % 2), y - 40 * (i // 2)) for i in range(4)])
    canvas, tile_ids = np.full((256, 256, 3), 114, np.uint8), np.zeros((256, 256), np.float32)
    for index, (left, top) in enumerate(corners):
        region = np.s_[64 + top : 104 + top, 64 + left : 128 + left]
        canvas[region], tile_ids[region] = images[index], 2 + index**2
    zoom = rng.uniform(0.5, 1.5)
    origin = rng.uniform(26, 38, 2) - 64 * zoom
    matrix = np.array([[zoom, 0, origin[0] + (zoom - 1) / 2], [0, zoom, origin[1] + (zoom - 1) / 2]])
    expected = cv2.warpAffine(canvas[64:192, 64:192], matrix, (64, 64), borderValue=(114,) * 3)
    # Pixels that interpolate between two tiles get an id that is not in this list.
    warped_ids = cv2.warpAffine(tile_ids[64:192, 64:192], matrix, (64, 64))
    interior_mask = np.isin(warped_ids.round(4), [0, 2, 3, 6, 11])

    actual = np.empty((64, 64, 3), np.uint8)
    affine = AffineTransforms(np.array([128]), np.array([zoom]), origin[None])
    [tiles] = project_tiles(np.arange(4)[None], corners[None], np.array([64, 40]), affine, 64)
    warp_tiles(tiles, lambda index, start, end: images[index, start:end], actual)
    assert interior_mask.mean() > 0.85
    assert np.abs(actual.astype(int) - expected)[interior_mask].max() <= 8  # OpenCV 4 samples at 1/32 pixel


@pytest.mark.parametrize("mosaic", [False, True])
@pytest.mark.parametrize("transforms", [{}, {"VerticalFlip": 1}])
def test_augmented_boxes_match_object_pixels(tmp_path, mosaic, transforms):
    source_boxes = [[40, 30, 100, 70], [170, 90, 210, 140]]
    augmenter, checked_count = make_red_box_augmenter(tmp_path, source_boxes, transforms=transforms), 0
    for seed in range(30):
        image, boxes, _ = make_sample(augmenter, seed, mosaic=mosaic)
        coverage = (image[..., 0].astype(float) - image[..., 1]) / 255
        for box in boxes[((boxes > 3) & (boxes < 125)).all(1)]:
            (left, top), (right, bottom) = box[:2].astype(int) - 2, box[2:].astype(int) + 3
            patch = coverage[top:bottom, left:right]
            rows, columns = np.mgrid[top:bottom, left:right] + 0.5
            centroid = [np.average(axis, weights=patch) for axis in (columns, rows)]
            assert centroid == pytest.approx((box[:2] + box[2:]) / 2, abs=0.3)
            assert patch.sum() == pytest.approx((box[2:] - box[:2]).prod(), rel=0.1)
            checked_count += 1
    assert checked_count > 20


def test_augmenter_drops_boxes_of_two_pixels_or_less(tmp_path):
    boxes = [[10, 10, 14, 60], [40, 10, 46, 60]]
    augmenter = make_red_box_augmenter(tmp_path, boxes, zoom=0, shift=0, flip=0)
    assert make_sample(augmenter, 0)[1].tolist() == [[20, 29, 23, 54]]


def test_augmenter_returns_objects_of_requested_image_without_crowds(tmp_path):
    mixed_boxes = [[8, 8, 24, 24], [0, 0, 64, 64], [32, 8, 48, 40]]
    annotations = [
        make_annotations([[0, 0, 40, 40]], [1], [True], size=(256, 256)),
        make_annotations(mixed_boxes, [2, 3, 4], [False, True, False], size=(64, 64)),
        make_annotations([], size=(128, 64)),
        make_annotations([[40, 20, 80, 100]], [5], size=(512, 256)),
    ]
    paths = [tmp_path / f"{index}.png" for index in range(4)]
    for path, annotation in zip(paths, annotations, strict=True):
        cv2.imwrite(str(path), np.zeros((annotation.height, annotation.width, 3), np.uint8))
    images = ImageCache(make_split(paths, annotations, list("abcdef")), 128)
    augmenter = Augmenter(images, AugmentConfig(zoom=0, shift=0, flip=0, **GEOMETRY_ONLY))
    samples = [make_sample(augmenter, 0, index=index) for index in range(4)]
    assert [(boxes.tolist(), labels.tolist()) for _, boxes, labels in samples] == [
        ([], []),
        ([[16, 16, 48, 48], [64, 16, 96, 80]], [2, 4]),
        ([], []),
        ([[10, 37, 20, 57]], [5]),
    ]


def test_augmenter_keeps_boxes_with_over_ten_percent_visible(tmp_path):
    augmenter = make_red_box_augmenter(tmp_path, [[0, 0, 256, 160]], zoom=0, shift=0.9)
    samples = (make_sample(augmenter, seed) for seed in range(200))
    results = [((image[..., 0] == 255).sum() / (128 * 80), len(boxes)) for image, boxes, _ in samples]
    assert {box_count for visible_fraction, box_count in results if visible_fraction < 0.09} == {0}
    assert {box_count for visible_fraction, box_count in results if visible_fraction > 0.11} == {1}


@pytest.fixture(scope="module")
def imbalanced_images(tmp_path_factory):
    """Twenty images: image 0 is empty, the others have a red box, and image 7 also has a green one."""
    directory = tmp_path_factory.mktemp("imbalanced")
    paths, annotations = [directory / f"{index}.png" for index in range(20)], []
    for index, path in enumerate(paths):
        boxes = {0: [], 7: [COMMON_BOX, RARE_BOX]}.get(index, [COMMON_BOX])
        image = np.zeros((160, 256, 3), np.uint8)
        for channel, (left, top, right, bottom) in enumerate(boxes):
            image[top:bottom, left:right, channel] = 255
        cv2.imwrite(str(path), image[..., ::-1])
        annotations.append(make_annotations(boxes, labels=range(len(boxes)), size=(256, 160)))
    images = ImageCache(make_split(paths, annotations, ["red", "green"]), 256)
    images.populate_cache()
    return images


def iterate_crops(images, crop_count, crop_balance):
    config = AugmentConfig(**GEOMETRY_ONLY, mosaic=0, crop=64, zoom=0.25, crop_balance=crop_balance)
    augmenter, rng = Augmenter(images, config), np.random.default_rng(0)
    for index in range(crop_count):
        crop = np.empty((64, 64, 3), np.uint8)
        yield crop, *augmenter(index % len(augmenter), rng, crop, mosaic=False)


@pytest.mark.parametrize("crop_balance", [0, 0.15])
def test_crop_boxes_match_object_pixels(imbalanced_images, crop_balance):
    checked_count = 0
    for crop, boxes, labels in iterate_crops(imbalanced_images, 100, crop_balance):
        for box, label in zip(boxes, labels, strict=True):
            rows, columns = np.nonzero(crop[..., label] > 127)
            expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(box, expected, atol=1)
            checked_count += 1
    assert checked_count >= 95


@pytest.mark.parametrize(("crop_balance", "expected"), [(0, 0.025), (0.15, 0.1 + 0.9 * 0.025)])
def test_crop_balance_oversamples_rare_class_by_its_deficit(imbalanced_images, crop_balance, expected):
    has_rare_class = [1 in labels for *_, labels in iterate_crops(imbalanced_images, 2000, crop_balance)]
    assert np.mean(has_rare_class) == pytest.approx(expected, abs=0.015)


def test_crop_balance_without_rare_class_leaves_crops_unchanged(imbalanced_images):
    unbalanced, balanced = (iterate_crops(imbalanced_images, 40, balance) for balance in (0, 0.05))
    for (expected, *_), (actual, *_) in zip(unbalanced, balanced, strict=True):
        np.testing.assert_array_equal(actual, expected)
