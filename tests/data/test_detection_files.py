import json

import numpy as np
import pytest

from psyolo import UserError
from psyolo.data.detection_files import (
    is_saved_results,
    read_detections,
    write_coco_results,
    write_visdrone_results,
)
from psyolo.data.formats.discovery import read_split
from tests.support.dataset_writers import (
    CLASSES,
    SPLITS,
    ZERO_BASED_IDS,
    make_coco_content,
    write_coco_dataset,
    write_file,
    write_yolo_split,
)
from tests.support.factories import make_annotations, make_detections, make_split

ENTRY = {"image_id": "scene_0001", "category_id": 4, "bbox": [1, 2, 3.5, 4], "score": 0.5}
parametrize_formats = pytest.mark.parametrize(
    ("write", "name"), [(write_coco_results, "detections.json"), (write_visdrone_results, "detections")]
)


@pytest.fixture(scope="module")
def split(synthetic_dataset):
    return read_split(synthetic_dataset, "val")


@pytest.fixture
def detections(split):
    """The ground truth with noise, by descending score. The last image has no detections."""
    rng, detections = np.random.default_rng(0), []
    for image in list(split)[:-1]:
        boxes = image.boxes + rng.normal(0, 1.5, image.boxes.shape)
        detections.append(make_detections(boxes, np.sort(rng.random(len(boxes)))[::-1], image.labels))
    return [*detections, make_detections([], [])]


def assert_detections_equal(actual, expected):
    for actual_image, expected_image in zip(actual, expected, strict=True):
        np.testing.assert_allclose(actual_image.boxes, expected_image.boxes, atol=1e-8)
        assert actual_image.scores.tolist() == expected_image.scores.tolist()
        assert actual_image.labels.tolist() == expected_image.labels.tolist()


@parametrize_formats
def test_detections_round_trip(split, detections, tmp_path, write, name):
    write(tmp_path / name, split, detections)
    assert_detections_equal(read_detections(tmp_path / name, split), detections)


def test_json_round_trips_with_non_utf8_file_name(tmp_path):
    split = make_split([tmp_path / "caf\udce9.jpg"], [make_annotations([[1, 2, 5, 6]])], ["car"])
    detections = [make_detections([[1, 2, 5, 6]], [0.5])]
    write_coco_results(tmp_path / "detections.json", split, detections)
    assert_detections_equal(read_detections(tmp_path / "detections.json", split), detections)


def test_json_entries_in_reverse_order_are_sorted_by_score(split, detections, tmp_path):
    write_coco_results(path := tmp_path / "detections.json", split, detections)
    write_file(path, json.dumps(json.loads(path.read_text())[::-1]))
    assert_detections_equal(read_detections(path, split), detections)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"image_id": "scene_0001.jpg"},
        {"image_id": 7, "file_name": r"C:\val\scene_0001.jpg"},
        {"category_id": "4", "score": "0.5", "bbox": ["1", "2", "3.5", "4"]},
        {"category_id": 4.0, "area": float("nan"), "segmentation": [[]]},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_entry_variants_give_equal_detections(split, tmp_path, fields, encoding):
    path = write_file(tmp_path / "detections.json", json.dumps([ENTRY | fields]).encode(encoding))
    empty, detection = make_detections([], []), make_detections([[1, 2, 4.5, 6]], [0.5], [3])
    assert_detections_equal(read_detections(path, split), [empty, detection, empty, empty])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"image_id": 1}, "not in the split"),
        ({"category_id": 0}, r"category_id from 1 \(pedestrian\) to 10 \(motor\)"),
        ({"category_id": 57}, "category_id from 1"),
        ({"bbox": [1, 2, 3]}, "bbox of 4 numbers"),
        ({"score": float("nan")}, "must be within"),
        ({"score": None}, "expected image_id"),
        ({"score": 10**400}, "expected image_id"),
    ],
)
def test_invalid_json_entry_is_reported_with_position(split, tmp_path, fields, message):
    path = write_file(tmp_path / "detections.json", json.dumps([ENTRY, ENTRY | fields]))
    with pytest.raises(UserError, match=rf"detections\.json, detection 2: .*{message}"):
        read_detections(path, split)


@pytest.mark.parametrize(
    ("text", "message"),
    [("{}", "not in COCO's results format"), ("[\n{]", "line 2"), ('[{"a":' + "[" * 10**6, "nested")],
    ids=["object", "syntax-error", "deep-nesting"],
)
def test_invalid_json_file_is_rejected(split, tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read_detections(write_file(tmp_path / "detections.json", text), split)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "note", ["", "}, {" * 50, [{"x": 1}] * 50], ids=["plain", "boundaries-in-string", "nested-objects"]
)
def test_json_of_many_chunks_is_read_completely(split, tmp_path, note, indent):
    scores = np.linspace(1, 0, 2000).tolist()
    text = json.dumps([ENTRY | {"score": score, "note": note} for score in scores], indent=indent)
    detections = read_detections(write_file(tmp_path / "detections.json", text), split)
    assert np.concatenate([image.scores for image in detections]).tolist() == scores


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b",]", "line 1: not valid JSON"),
        (b"", "line 1: not valid JSON"),
        (b', {"note": "\xe9"}]', "line 1: not UTF-8"),
        (b", {}]", "detection 2001: expected image_id"),
        (
            b", %b]" % json.dumps(ENTRY | {"category_id": 99}).encode(),
            "detection 2001: expected a category_id",
        ),
    ],
    ids=["trailing-comma", "truncated", "latin-1", "missing-keys", "unknown-category"],
)
def test_error_in_last_json_chunk_is_located(split, tmp_path, ending, message):
    (path := tmp_path / "detections.json").write_bytes(json.dumps([ENTRY] * 2000).encode()[:-1] + ending)
    with pytest.raises(UserError, match=message):
        read_detections(path, split)


@parametrize_formats
def test_negative_sizes_are_counted_and_rejected_above_half(split, tmp_path, caplog, write, name):
    def write_and_read(boxes):
        write(tmp_path / name, split, [make_detections(boxes, [0.5] * len(boxes))] * len(split))
        read_detections(tmp_path / name, split)

    valid_box, inverted_box = [1, 2, 5, 6], [1, 6, 5, 2]
    write_and_read([valid_box, inverted_box])
    assert "4 of 8 boxes have a negative width or height" in caplog.text
    with pytest.raises(UserError, match="8 of 12 boxes have a negative width or height"):
        write_and_read([valid_box, inverted_box, inverted_box])


def test_missing_visdrone_result_file_is_rejected(split, detections, tmp_path):
    write_visdrone_results(tmp_path, split, detections)
    (tmp_path / "scene_0002.txt").unlink()
    with pytest.raises(UserError, match=r"has no scene_0002\.txt"):
        read_detections(tmp_path, split)


def test_zero_based_visdrone_categories_are_rejected(split, detections, tmp_path):
    write_visdrone_results(tmp_path, split, detections)
    write_file(tmp_path / "scene_0003.txt", "1,2,3,4,0.5,0,-1,-1\n")
    with pytest.raises(UserError, match="appear to start at 0"):
        read_detections(tmp_path, split)


@pytest.fixture(scope="module")
def coco_split(tmp_path_factory):
    """The val images of SPLITS, with category ids from 0."""
    return read_split(write_coco_dataset(tmp_path_factory.mktemp("coco"), ids=ZERO_BASED_IDS), "val")


def write_perfect_results(directory, edit_entry):
    entries = [
        entry | edit_entry(entry)
        for entry in make_coco_content(SPLITS["val"], ZERO_BASED_IDS, score=0.9)["annotations"]
    ]
    return write_file(directory / "detections.json", json.dumps(entries))


def assert_equals_ground_truth(detections, split):
    for actual, expected in zip(detections, split, strict=True):
        assert (actual.boxes.tolist(), actual.labels.tolist()) == (
            expected.boxes.tolist(),
            expected.labels.tolist(),
        )


def test_class_name_takes_precedence_over_category_id(coco_split, tmp_path):
    path = write_perfect_results(
        tmp_path, lambda entry: {"category_id": 77, "category_name": CLASSES[entry["category_id"]].upper()}
    )
    assert_equals_ground_truth(read_detections(path, coco_split), coco_split)


def test_other_name_for_class_requires_class_map(coco_split, tmp_path):
    names = ["person", *CLASSES[1:]]
    path = write_perfect_results(tmp_path, lambda entry: {"category_name": names[entry["category_id"]]})
    with pytest.raises(UserError, match=r"lacks \('person'\), and no detection of pedestrian"):
        read_detections(path, coco_split)
    class_map = {"pedestrian": "person", "people": "person"}
    assert_equals_ground_truth(
        read_detections(path, coco_split, class_map), coco_split.map_classes(class_map)
    )


def test_class_map_applies_to_category_ids(coco_split, tmp_path):
    path, class_map = write_perfect_results(tmp_path, lambda entry: {}), {"van": "car"}
    assert_equals_ground_truth(
        read_detections(path, coco_split, class_map), coco_split.map_classes(class_map)
    )


def test_whole_coco_file_is_matched_by_its_own_names(coco_split, tmp_path):
    content = make_coco_content(SPLITS["val"], dict(zip(CLASSES, range(20, 10, -1), strict=True)), score=0.9)
    text = (
        json.dumps(content)
        .replace('"image_id": 7', '"image_id": 99')
        .replace('"id": 7, "file', '"id": 99, "file')
    )
    assert_equals_ground_truth(read_detections(write_file(tmp_path / "a.json", text), coco_split), coco_split)


@pytest.mark.parametrize(("names", "score"), [(CLASSES, " 0.9"), (CLASSES, ""), (CLASSES[::-1], " 0.9 17")])
def test_yolo_text_is_read_without_files_for_empty_images(coco_split, tmp_path, names, score):
    write_yolo_split(SPLITS["val"][:2], tmp_path / "images", directory := tmp_path / "labels", names)
    for path in directory.iterdir():
        write_file(path, path.read_text().replace("\n", f"{score}\n"))
    if names != CLASSES:
        write_file(directory / "classes.txt", "\n".join(names))
    assert_equals_ground_truth(detections := read_detections(directory, coco_split), coco_split)
    assert set(detections[0].scores) == {0.9 if score else 1}


@pytest.mark.parametrize(
    ("convert_box", "message"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "appear to be two corners"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "appear to be center, width and height"),
        (lambda *box: [value / 200 for value in box], "appear normalized"),
    ],
)
def test_other_box_format_is_rejected(coco_split, tmp_path, convert_box, message):
    path = write_perfect_results(tmp_path, lambda entry: {"bbox": convert_box(*entry["bbox"])})
    with pytest.raises(UserError, match=message):
        read_detections(path, coco_split)


def test_ids_from_one_are_rejected_for_dataset_with_ids_from_zero(coco_split, tmp_path):
    path = write_perfect_results(tmp_path, lambda entry: {"category_id": min(entry["category_id"] + 1, 9)})
    entries = json.loads(path.read_text())
    write_file(path, json.dumps([entry for entry in entries if entry["category_id"] < 9]))
    with pytest.raises(UserError, match=r"appear to start at 1.*from 0 \(pedestrian\)"):
        read_detections(path, coco_split)


def test_only_saved_results_are_recognized_as_own_output(split, detections, tmp_path):
    write_coco_results(tmp_path / "saved.json", split, detections)
    write_visdrone_results(tmp_path, split, detections)
    assert all(map(is_saved_results, tmp_path.iterdir()))
    assert not is_saved_results(write_file(tmp_path / "other.json", json.dumps([ENTRY])))
    assert not is_saved_results(write_file(tmp_path / "labels.txt", "1,2,3,4,1,4,0,0\n"))
