from types import SimpleNamespace

import pytest
import torch

from psyolo import Row, Study
from psyolo.data.formats.visdrone import CLASS_NAMES
from psyolo.studies.expansion import StudyOptions, expand_studies
from psyolo.studies.scoring import RowResult
from psyolo.studies.table import StudyTableBuilder

PUBLISHED = {"mAP50": 40, "Params (M)": 5, "FPS": 240}


@pytest.mark.parametrize(
    ("overrides", "reduced_split", "class_count", "expected"),
    [
        ({"train.seed": 1, "train.workers": 2}, None, 10, {"mAP50", "Params (M)"}),
        ({"model.scale": "n"}, None, 10, set()),
        ({"train.epochs": 30}, None, 10, {"Params (M)"}),
        ({}, "train", 10, {"Params (M)"}),
        ({}, "val", 4, set()),
    ],
)
def test_difference_requires_published_conditions(overrides, reduced_split, class_count, expected):
    study, options = Study([Row("row", "ps-yolo-s", published=PUBLISHED)]), StudyOptions(overrides=overrides)
    splits = SimpleNamespace(
        train=SimpleNamespace(class_names=CLASS_NAMES[:class_count]),
        describe_size_differences=lambda names: ["fewer images"] * (reduced_split in names),
    )
    [row] = expand_studies({"study": study}, options)["study"]
    result = RowResult(row, values={column: [1.0] for column in PUBLISHED})
    builder = StudyTableBuilder(options, splits, torch.device("cpu"), False, 100)
    assert set(builder._list_comparable_columns(study, result)) == expected
