"""`evaluate` of weights, with a class mapping and with recorded thresholds."""

import logging

import pytest

import psyolo
from psyolo.data.formats.visdrone import CLASS_NAMES
from tests.support.inference import save_random_weights


@pytest.fixture
def weights_path(tmp_path):
    fields = {"class_names": ("vehicle", "human", "boat"), "min_score": 0.37, "nms_iou": 0.4}
    return save_random_weights(tmp_path / "weights.safetensors", **fields)


def test_evaluate_maps_both_class_lists_and_logs_confidence(
    weights_path, synthetic_dataset, tmp_path, caplog
):
    class_map = dict.fromkeys(CLASS_NAMES) | {"car": "vehicle", "van": "vehicle", "people": "person"}
    options = {"class_map": class_map | {"human": "person"}, "save_coco": tmp_path / "results.json"}
    with caplog.at_level(logging.INFO, "psyolo"):
        metrics = psyolo.evaluate(weights_path, synthetic_dataset, min_score=0, **options)
    assert list(metrics["coco"]["per_class_AP"]) == ["person", "vehicle"]
    assert "Recommended confidence for prediction: 0.37, with NMS at 0.4" in caplog.text
    assert "the dataset lacks them: boat" in caplog.text
    options = {"class_map": class_map, "detections": options["save_coco"]}
    assert psyolo.evaluate(data=synthetic_dataset, **options)["coco"] == metrics["coco"]


def test_evaluate_rejects_unknown_class_in_class_map(weights_path, synthetic_dataset):
    with pytest.raises(psyolo.UserError, match="Did you mean truck"):
        psyolo.evaluate(weights_path, synthetic_dataset, class_map={"truk": "vehicle"})
