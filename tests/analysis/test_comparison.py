import numpy as np
import pytest

from psyolo.analysis.comparison import compute_differences


def make_resampled_scores(seed_scores, noise=(0,) * 9):
    """Return one run per score, whose resamples are that score plus each value of `noise`."""
    return {"AP": np.array(seed_scores)[:, None] + np.concatenate([[0], noise])}


def test_seed_interval_equals_welch_interval():
    # Difference 0.079167, standard error 0.014743, 2.1140 degrees of freedom, t(0.975) = 4.0878.
    baseline, other = make_resampled_scores([0.20, 0.22, 0.25]), make_resampled_scores([0.30, 0.305])
    interval = compute_differences(baseline, other)["AP"]["interval_over_seeds"]
    assert interval == pytest.approx(0.079167 + np.array([-1, 1]) * 4.0878 * 0.014743, abs=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("score", [0.2, 0.3])
def test_seed_interval_without_variance_is_the_difference(score):
    result = compute_differences(make_resampled_scores([0.2, 0.2]), make_resampled_scores([score, score]))
    assert result["AP"]["interval_over_seeds"] == pytest.approx((score - 0.2, score - 0.2))


@pytest.mark.parametrize(
    ("baseline_scores", "other_scores", "noise_std", "verdict"),
    [
        ([0.2], [0.21], 0.02, "within image noise"),
        ([0.2], [0.21], 0.001, "better on these images; needs more seeds"),
        ([0.2, 0.22], [0.21, 0.23], 0.001, "within seed noise"),
        ([0.2, 0.201], [0.22, 0.221], 0.001, "better"),
        ([0.22, 0.221], [0.2, 0.201], 0.001, "worse"),
    ],
)
def test_verdict_ignores_noise_common_to_both_sides(baseline_scores, other_scores, noise_std, verdict):
    common_noise, independent_noise = np.random.default_rng(0).normal(size=(2, 1000))
    baseline = make_resampled_scores(baseline_scores, common_noise)
    other = make_resampled_scores(other_scores, common_noise + noise_std * independent_noise)
    result = compute_differences(baseline, other)["AP"]
    assert result["verdict"] == verdict
    assert np.ptp(result["interval_over_images"]) == pytest.approx(2 * 1.96 * noise_std, rel=0.1)


def test_paper_gain_with_coco_loss_is_not_reported_as_better():
    baseline = {key: np.full((1, 101), 0.3) for key in ("coco/AP", "paper/AP", "coco/AP50", "paper/AP50")}
    other = {key: scores + (-0.01 if key == "coco/AP" else 0.01) for key, scores in baseline.items()}
    verdicts = [result["verdict"].split()[0] for result in compute_differences(baseline, other).values()]
    assert verdicts == ["worse", "coco", "better", "better"]
