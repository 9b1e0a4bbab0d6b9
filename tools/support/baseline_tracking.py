"""The baseline's side of benchmark_tracking.py. It only calls Ultralytics."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from support.pans import Pan, render_pan

MIN_SCORE = 0.1  # the default of Ultralytics' track mode


def track_pans(
    cache_path: str, config_name: str | None, overrides: dict[str, float]
) -> list[list[list[list[float]]]]:
    """Return rows (x1, y1, x2, y2, ID) by pan and frame. `config_name` None selects the default tracker."""
    from ultralytics.cfg import get_cfg
    from ultralytics.engine.results import Boxes
    from ultralytics.trackers.track import TRACKER_MAP
    from ultralytics.utils import YAML
    from ultralytics.utils.checks import check_yaml

    config = SimpleNamespace(**YAML.load(check_yaml(config_name or get_cfg().tracker)) | overrides)
    results = []
    for entry in json.loads(Path(cache_path).read_text()):
        tracker, tracks = TRACKER_MAP[config.tracker_type](config), []
        for frame, rows in zip(render_pan(Pan(*entry["pan"])), entry["detections"], strict=True):
            boxes = Boxes(np.array(rows, np.float32).reshape(-1, 6), frame.image.shape[:2])
            bgr_image = np.ascontiguousarray(frame.image[..., ::-1])
            tracks.append(
                [row[:5].tolist() for row in tracker.update(boxes, bgr_image, conf_thresh=MIN_SCORE)]
            )
        results.append(tracks)
    return results
