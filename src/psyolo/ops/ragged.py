"""Ragged data in flat NumPy arrays."""

import numpy as np


def expand_group_sizes(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's group index and offset in its group, for consecutive groups of size `counts`."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]


def compute_group_ranks(groups: np.ndarray) -> np.ndarray:
    """Return, for each element of the non-negative `groups`, the number of earlier equal elements."""
    ranks = np.empty(len(groups), np.int64)
    ranks[argsort_stable(groups)] = expand_group_sizes(np.bincount(groups))[1]
    return ranks


def argsort_stable(integers: np.ndarray) -> np.ndarray:
    """Stably argsort non-negative `integers` in the smallest dtype: NumPy radix-sorts up to 16 bits."""
    return integers.astype(np.min_scalar_type(integers.max(initial=0))).argsort(kind="stable")
