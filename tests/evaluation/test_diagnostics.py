from psyolo.evaluation.diagnostics import compute_ap_by_size, compute_confusion_matrix
from psyolo.evaluation.matching import EvaluationIndex
from tests.support.factories import make_annotations, make_detections


def test_confusion_matrix_pairs_confident_detections_by_iou():
    annotations = make_annotations([[0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60]], [0, 1, 1])
    boxes = [[0, 0, 10, 9], [0, 0, 10, 10], [20, 20, 30, 30], [50, 50, 60, 60], [90, 90, 99, 99]]
    detections = make_detections(boxes, [0.9, 0.8, 0.7, 0.2, 0.6], [0, 1, 1, 1, 0])
    counts = compute_confusion_matrix([annotations], [detections], 2)
    assert counts.tolist() == [[0, 0, 2], [1, 1, 0], [0, 1, 0]]


def test_ap_by_size_is_none_for_ranges_without_objects():
    annotations = make_annotations([[0, 0, 5, 5], [20, 20, 40, 40], [100, 100, 220, 220]])
    detections = make_detections(annotations.boxes[1:], [0.9, 0.8])
    assert compute_ap_by_size(EvaluationIndex([annotations], [detections], 1)) == [0, None, 1, None, None, 1]
