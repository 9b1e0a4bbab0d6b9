import numpy as np

from tools.support.identity_metrics import compute_idf1, count_identity_matches


def test_idf1_of_track_with_id_switch_and_miss():
    true_rows = np.array([[0.0, 0, 10, 10, 1]])
    predictions = [[[0, 0, 10, 10, 7]]] * 3 + [[[0, 0, 10, 10, 8]]] * 2 + [[[6, 0, 16, 10, 7]], []]
    counts = count_identity_matches((true_rows, np.reshape(rows, (-1, 5))) for rows in predictions)
    assert counts.tolist() == [3, 7, 6]
    assert compute_idf1(counts[None]) == 6 / 13
