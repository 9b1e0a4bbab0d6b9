"""Comparison of models: seed grouping, a paired bootstrap over images, and Welch's interval over seeds."""

import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict

import numpy as np
from scipy.stats import ttest_ind

from psyolo.analysis.detection_cache import read_experiment
from psyolo.checkpoint.run_directory import reset_runtime_settings
from psyolo.errors import UserError
from psyolo.evaluation.bootstrap import compute_resampled_scores, sample_bootstrap_counts
from psyolo.evaluation.matching import EvaluationIndex
from psyolo.inference.model_source import FileSource, RunSource
from psyolo.utils.config import iterate_fields
from psyolo.utils.device import get_cpu_count

DEFAULT_RESAMPLE_COUNT, MIN_RESAMPLE_COUNT, MAX_RESAMPLE_COUNT = 1000, 100, 20_000

Interval = tuple[float, float]  # 95% confidence
# Scores [runs, 1 + resamples] by "protocol/key". Column 0 is the score on the original split.
ResampledScores = dict[str, np.ndarray]
_SEED = "train.seed"


def compare_sources(
    sources: Mapping[str, FileSource], indexes: Mapping[str, EvaluationIndex], resample_count: int
) -> dict[str, Any]:
    """Return the "groups" and "comparisons" of the `compare` report. Both mappings are by source name."""
    attributes = {name: _collect_run_attributes(source) for name, source in sources.items()}
    groups = _group_by_config(attributes)
    scores = bootstrap_scores([[indexes[name] for name in group] for group in groups], resample_count)
    summaries, comparisons = [], []
    for group, group_scores in zip(groups, scores, strict=True):
        means = {
            key: {"mean": float(values[:, 0].mean()), "std": compute_sample_std(values[:, 0])}
            for key, values in group_scores.items()
            if np.isfinite(values[0, 0])
        }
        paths = [str(sources[name].path) for name in group]
        seeds = [attributes[name][_SEED] for name in group if attributes[name]]
        summaries.append({"name": group[0], "runs": paths, "seeds": seeds, "scores": means})
    for group, group_scores in zip(groups[1:], scores[1:], strict=True):
        baseline, other = attributes[groups[0][0]], attributes[group[0]]
        is_pooled = max(len(groups[0]), len(group)) > 1
        keys = [key for key in _find_differing_keys(baseline, other) if not (is_pooled and key == _SEED)]
        settings = {key: [baseline[key], other[key]] for key in keys} if baseline and other else None
        comparison = {"baseline": groups[0][0], "name": group[0], "settings": settings}
        comparisons.append(comparison | {"scores": compute_differences(scores[0], group_scores)})
    return {"groups": summaries, "comparisons": comparisons}


class ScoreDifference(TypedDict):
    """One score of a model against a baseline, as fractions of 1, averaged over seeds."""

    baseline: float
    value: float
    difference: float
    interval_over_images: Interval
    interval_over_seeds: Interval | None  # None unless both sides have at least two seeds
    verdict: str


def check_resample_count(count: int) -> None:
    """Raise UserError if `count` is outside the supported range."""
    if not MIN_RESAMPLE_COUNT <= count <= MAX_RESAMPLE_COUNT:
        raise UserError(f"`resamples` ({count}) must be from {MIN_RESAMPLE_COUNT} to {MAX_RESAMPLE_COUNT:,}.")


def bootstrap_scores(
    groups: Sequence[Sequence[EvaluationIndex]], resample_count: int
) -> list[ResampledScores]:
    """Score each group, the seeds of one config, on the same resamples of images, so that they are paired."""
    image_count = len(groups[0][0].annotations)
    counts = np.vstack([np.ones(image_count, np.int32), sample_bootstrap_counts(image_count, resample_count)])
    with ThreadPoolExecutor(get_cpu_count()) as executor:
        pending = [executor.map(compute_resampled_scores, group, [counts] * len(group)) for group in groups]
    return [{key: np.stack([run[key] for run in runs]) for key in runs[0]} for runs in map(list, pending)]


def compute_differences(baseline: ResampledScores, other: ResampledScores) -> dict[str, ScoreDifference]:
    """Return `other` minus `baseline`, with intervals and a verdict, for each score that is defined."""
    differences = {
        key: _compute_difference(baseline[key], other[key]) for key in other if np.isfinite(other[key][0, 0])
    }
    # The paper protocol credits recall that is never reached, so dropping detections can raise its AP.
    for key, result in differences.items():
        coco_difference = differences.get(key.replace("paper/", "coco/"), result)["difference"]
        if result["difference"] * coco_difference < 0 and not result["verdict"].startswith("within"):
            result["verdict"] = "coco has the other sign; go by that"
    return differences


def compute_sample_std(values: Sequence[float] | np.ndarray) -> float | None:
    """Return the sample standard deviation, or None for a single value."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def _compute_difference(baseline: np.ndarray, other: np.ndarray) -> ScoreDifference:
    differences = other.mean(0) - baseline.mean(0)
    low, high = np.nanquantile(differences[1:], [0.025, 0.975]).tolist()
    seed_interval = None
    if min(len(baseline), len(other)) > 1:
        # Unpaired, because one seed initializes two models unrelatedly. SciPy warns about equal scores.
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            interval = ttest_ind(other[:, 0], baseline[:, 0], equal_var=False).confidence_interval(0.95)
        seed_interval = float(interval.low), float(interval.high)
    direction = "better" if differences[0] > 0 else "worse"
    if low <= 0 <= high:
        verdict = "within image noise"
    elif seed_interval is None:
        verdict = f"{direction} on these images; needs more seeds"
    else:
        verdict = "within seed noise" if seed_interval[0] <= 0 <= seed_interval[1] else direction
    return {
        "baseline": float(baseline[:, 0].mean()),
        "value": float(other[:, 0].mean()),
        "difference": float(differences[0]),
        "interval_over_images": (low, high),
        "interval_over_seeds": seed_interval,
        "verdict": verdict,
    }


def _collect_run_attributes(source: FileSource) -> dict[str, Any]:
    """Return the settings and provenance of `source`, or nothing if it records no experiment."""
    if (experiment := read_experiment(source)) is None:
        return {}
    attributes = {name: value for name, value, _ in iterate_fields(reset_runtime_settings(experiment))}
    if isinstance(source, RunSource):
        saved = source.run_directory.read_config()
        attributes |= {
            "weights": source.path.stem,
            "finished": source.run_directory.is_finished(),
            "training labels": saved["data"]["fingerprint"],
            "training images": saved["data"].get("content"),
            "psyolo's source": saved.get("code", {}).get("source_sha256"),
            "custom code": saved.get("inputs", {}).get("custom_code"),
            "initial weights": saved.get("inputs", {}).get("weights"),
        }
    return attributes


def _group_by_config(attributes: Mapping[str, dict[str, Any]]) -> list[list[str]]:
    """Group the names of sources that pairwise differ in the seed and in nothing else."""
    groups: list[list[str]] = []
    for name, run_attributes in attributes.items():
        for group in groups:
            if all(_find_differing_keys(run_attributes, attributes[member]) == [_SEED] for member in group):
                group.append(name)
                break
        else:
            groups.append([name])
    # A single group would leave nothing to compare, so its seeds are compared with each other.
    return groups if len(groups) > 1 else [[name] for name in attributes]


def _find_differing_keys(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    return [key for key in first if key in second and first[key] != second[key]]
