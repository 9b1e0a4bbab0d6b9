"""The scores of COCO files equal those that pycocotools computes from the same files."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import psyolo
from tests.support.dataset_writers import write_file

KEYS = ("AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR500", "ARs", "ARm", "ARl")


@pytest.mark.parametrize("seed", range(3))
def test_declared_areas_tied_scores_and_iou_on_thresholds_equal_pycocotools(seed, tmp_path):
    rng, annotations, detections = np.random.default_rng(seed), [], []
    for index in range(1, 121):
        (x, y), width, height = rng.uniform(0, 400, 2).round(2), 20 * rng.integers(1, 8), rng.uniform(9, 150)
        entry = {
            "image_id": index % 10,
            "category_id": 1 + index % 3,
            "bbox": [x, y, int(width), round(height, 2)],
        }
        annotations.append(
            entry
            | {"id": index, "area": width * height * rng.uniform(0.2, 1), "iscrowd": int(index % 20 == 0)}
        )
        # The IoU is a multiple of 0.05, up to rounding.
        box = [x, y, int(width // 20 * rng.integers(10, 20)), round(height, 2)]
        detections.append(entry | {"bbox": box, "score": round(rng.random(), 1)})
    images = [
        {"id": index, "file_name": f"{9 - index}.jpg", "width": 640, "height": 640} for index in range(10)
    ]
    categories = [{"id": index, "name": str(index)} for index in (1, 2, 3)]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    data = write_file(tmp_path / "val.json", json.dumps(content))
    results = write_file(tmp_path / "results.json", json.dumps(detections))

    reference = COCOeval(ground_truth := COCO(data), ground_truth.loadRes(str(results)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    metrics = psyolo.evaluate(detections=results, data=data)["coco"]
    assert [metrics[key] for key in KEYS] == pytest.approx(reference.stats, abs=1e-9)
