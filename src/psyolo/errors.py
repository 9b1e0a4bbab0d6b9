"""Exceptions that reach the user, and helpers for their messages."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class UserError(Exception):
    """Invalid input that the user can correct. The CLI prints the message without a traceback."""


class TrainingInterrupted(KeyboardInterrupt):
    """Training was interrupted by a signal, and can be resumed from `run_directory`."""

    def __init__(self, run_directory: Path) -> None:
        super().__init__(run_directory)
        self.run_directory = run_directory


def format_error(error: Exception) -> str:
    """Return the message of `error` on one line, prefixed with its type unless it is a UserError."""
    prefix = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
    return prefix + " ".join(str(error).split())


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the `choices` closest to `name`, or lists all if none is close."""
    choices = list(choices)
    matches = difflib.get_close_matches(name, choices, n=2)
    return f"Did you mean {' or '.join(matches)}?" if matches else f"Choose from: {', '.join(choices)}."
