"""Invalid arguments of `reproduce`, `bench` and `check`, which are rejected before any data is read."""

import pytest

import psyolo
from tests.support.factories import get_cli_error


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("table8 --sizes-only", "Did you mean table"),
        ("table1", "Pass --data, or --sizes-only"),
        ("table1 --sizes-only --rows PS-YOLO", "Did you mean PS-YOLO-"),
        ("table1 --sizes-only --recipe fats", "Did you mean fast"),
        ("table1 --sizes-only --seeds 1 1", "distinct"),
        ("table1 --sizes-only --devices gpu", "Unknown device"),
        ("table2 --sizes-only --detections YOLOX-Tiny", "ROW=PATH"),
        ("kmm --sizes-only --model.attention none", "sets --model.attention itself"),
        ("kmm --sizes-only --train.muon-lr 0.1", "--train.muon-lr has no effect on any row"),
    ],
)
def test_reproduce_rejects_invalid_arguments(arguments, message):
    assert message in get_cli_error("reproduce", *arguments.split())


@pytest.mark.parametrize("name", ["train.epochs", "train.batch-size", "loss.box_gain", "augment.flip"])
def test_bench_rejects_training_options(name):
    with pytest.raises(psyolo.UserError, match=f"`{name.replace('-', '_')}` has no effect on bench"):
        psyolo.bench(["ps-yolo-n"], overrides={name: 1})


@pytest.mark.parametrize(
    "name", ["train.epochs", "loss.top_k", "augment.close_mosaic", "augment.crop_balance"]
)
def test_check_rejects_unused_options(name, tmp_path):
    with pytest.raises(psyolo.UserError, match=f"`{name}` has no effect"):
        psyolo.check(tmp_path, overrides={name: 1})


def test_check_suggests_spelling_of_unknown_option(tmp_path):
    with pytest.raises(psyolo.UserError, match=r"Did you mean .*train\.image.size"):
        psyolo.check(tmp_path, overrides={"train.imagesize": 64})
