"""Allocator tuning for the CLI."""

from psyolo.utils import host


def tune_allocator() -> None:
    """Tune the allocator for a command whose Python function leaves the process unchanged."""
    host.disable_malloc_trim()
