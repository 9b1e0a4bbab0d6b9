"""Formatting of confidence intervals, shared by the CLI and the study tables. Imports nothing heavy."""

from collections.abc import Mapping, Sequence
from typing import Any

INTERVAL_HEADINGS = ("Difference", "95% over images", "95% over seeds", "Verdict")
INTERVALS_EXPLAINED = (
    "Differences are in percentage points. The interval over images is a paired bootstrap, which varies the "
    "images and keeps the weights fixed. The interval over seeds is Welch's, which varies the seed and keeps "
    "the images fixed. The verdict is better or worse only if both exclude 0."
)


def format_interval_cells(difference: Mapping[str, Any]) -> list[str]:
    """Return the cells under INTERVAL_HEADINGS for one score of a comparison report."""
    intervals = (_format_interval(difference[f"interval_over_{unit}"]) for unit in ("images", "seeds"))
    return [_format_points(difference["difference"]), *intervals, difference["verdict"]]


def _format_points(fraction: float) -> str:
    return f"{100 * fraction:+.2f}"


def _format_interval(bounds: Sequence[float] | None) -> str:
    return " to ".join(map(_format_points, bounds or ()))
