from pathlib import Path

from tests.support.factories import make_annotations, make_split


def test_map_classes_merges_and_drops_by_name_in_any_case():
    boxes = [[index, 0, 9, 9] for index in range(3)]
    annotations = [make_annotations(boxes, [0, 1, 2]), make_annotations(boxes[:1], [3])]
    split = make_split([Path("a.jpg"), Path("b.jpg")], annotations, ["van", "bus", "person", "Car"])
    mapped = split.map_classes({"VAN": "car", "bus": None, "boat": "ship"})
    assert mapped.class_names == ("car", "person")
    assert [(image.labels.tolist(), image.boxes[:, 0].tolist()) for image in mapped] == [
        ([0, 1], [0, 2]),
        ([0], [0]),
    ]
    assert [mapped.categories[category_id] for category_id in split.list_category_ids()] == [0, -1, 1, 0]
