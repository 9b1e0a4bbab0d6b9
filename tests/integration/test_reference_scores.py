"""Real VisDrone labels, against the scores of the reference programs. Skipped without those files."""

import json
import shutil
import tarfile

import pytest

import psyolo
from psyolo.data.download import SPLIT_COUNTS
from psyolo.data.formats.discovery import read_split
from psyolo.training.initialization import resolve_box_init


@pytest.fixture(scope="module")
def label_root(reference_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("labels")
    with tarfile.open(reference_directory / "data" / "visdrone-annotations.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return root


@pytest.fixture(scope="module")
def splits(label_root):
    return {name: read_split(label_root, name, require_images=False) for name in SPLIT_COUNTS}


@pytest.mark.parametrize("name", ["small", "full"])
def test_metrics_equal_reference_programs(name, reference_directory, label_root, tmp_path):
    with tarfile.open(reference_directory / "reference-scores" / f"{name}-detections.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    stems = {path.stem for path in (tmp_path / "detections").iterdir()}
    source, subset = label_root / "VisDrone2019-DET-val", tmp_path / "VisDrone2019-DET-val"
    (subset / "annotations").mkdir(parents=True)
    for stem in stems:
        shutil.copy(source / "annotations" / f"{stem}.txt", subset / "annotations")
    header, *rows = (source / "image_sizes.csv").read_text().splitlines()
    rows = [row for row in rows if row.split(",")[0] in stems]
    (subset / "image_sizes.csv").write_text("\n".join([header, *rows]))

    json_path = tmp_path / "detections.json"
    metrics = psyolo.evaluate(detections=tmp_path / "detections", data=tmp_path, save_coco=json_path)
    expected = json.loads((reference_directory / "reference-scores" / f"{name}.json").read_text())
    for protocol in ("coco", "visdrone", "paper"):
        for key in expected[protocol].keys() - {"source", "derived"}:
            assert metrics[protocol][key] == pytest.approx(expected[protocol][key], abs=1e-9), (protocol, key)
    assert psyolo.evaluate(detections=json_path, data=tmp_path) == metrics


def test_visdrone_splits_have_counts_that_download_verifies(splits):
    assert {name: (len(split), len(split.boxes)) for name, split in splits.items()} == SPLIT_COUNTS


def test_visdrone_train_has_known_warnings_and_object_sizes(splits):
    train = splits["train"]
    assert train.warning_counts == {
        "boxes of the category others, dropped": 1532,
        "empty boxes dropped": 1,
        "duplicate boxes dropped": 4,
    }
    assert sum(len(image.ignored_regions) for image in train) == 8813
    assert train.compute_object_sizes(640).mean() == pytest.approx(15.26, abs=0.005)
    assert resolve_box_init("auto", train.compute_object_sizes(640), 8) == "paper"
