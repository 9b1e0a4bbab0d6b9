"""Translates resource failures during training into UserErrors."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from psyolo.errors import TrainingInterrupted, UserError

# PyTorch and OpenCV raise generic exception types for these failures, so only the message identifies them.
_OUT_OF_MEMORY = ("out of memory", "allocate memory", "insufficient memory", "bad_alloc", "alloc_failed")
_OUT_OF_SHARED_MEMORY = ("shared memory", "</torch_")
_WORKER_EXITED = ("dataloader worker (pid", "pin memory thread exited")
_RANK_EXITED = ("connection closed by peer", "connection reset by peer", "gloo/transport", "ncclremoteerror")


@contextmanager
def translate_errors(state_path: Path) -> Iterator[None]:
    """Raise TrainingInterrupted for an interrupt and UserError for a known failure; re-raise the rest.

    The message says how to resume if `state_path`, the run's resume.safetensors, exists.
    """
    try:
        yield
    except BaseException as error:
        # A signal to the process group also ends the workers, which raises other errors during cleanup.
        if is_caused_by_interrupt(error):
            raise TrainingInterrupted(state_path.parent) from None
        if (message := _describe_failure(error)) is None:
            raise
        hint = f" Every finished epoch is saved in {state_path.parent}; pass `resume` to continue."
        raise UserError(message + (hint if state_path.exists() else "")) from error


def is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Return whether `error` is a KeyboardInterrupt, or was raised while one was being handled."""
    return any(isinstance(context, KeyboardInterrupt) for context in _iterate_exception_chain(error))


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _contains_phrase(error, _OUT_OF_MEMORY)


def _describe_failure(error: BaseException) -> str | None:
    if isinstance(error, BrokenPipeError):  # the output stream was closed, so no message can be shown
        return None
    if isinstance(error, UserError):
        error_numbers = {getattr(context, "errno", None) for context in _iterate_exception_chain(error)}
        return f"{error} Free some disk space." if error_numbers & {errno.ENOSPC, errno.EDQUOT} else None
    if _contains_phrase(error, _OUT_OF_SHARED_MEMORY):
        return "The loader ran out of shared memory. Lower `train.workers`, or raise Docker's --shm-size."
    if isinstance(error, ChildProcessError) or _contains_phrase(error, _WORKER_EXITED):
        return "A loader worker died, most likely killed for lack of memory. Lower `train.workers`."
    if is_out_of_memory(error):
        return "Out of memory. Free some, or start a new run with a lower `train.batch_size`."
    if isinstance(error, RuntimeError) and _contains_phrase(error, _RANK_EXITED):
        return "Another rank has exited; see its error message."
    return f"{error}." if isinstance(error, OSError) else None


def _contains_phrase(error: BaseException, phrases: tuple[str, ...]) -> bool:
    return any(phrase in str(error).lower() for phrase in phrases)


def _iterate_exception_chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__context__
