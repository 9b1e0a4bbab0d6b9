"""The entry point of the `psyolo` command: logging setup, error messages and the exit status."""

import logging
import os
import re
import signal
import sys
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile

from cyclopts import CycloptsError

from psyolo.cli.commands import app
from psyolo.cli.interrupts import InterruptHandler, format_resume_hint
from psyolo.errors import UserError, format_suggestion
from psyolo.training.failures import is_out_of_memory
from psyolo.utils.config import format_flag
from psyolo.utils.launch import is_main_process


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv[1:]`). Return on success; else raise SystemExit."""
    arguments = sys.argv[1:] if arguments is None else arguments
    if not arguments:
        app.help_print([])
        sys.exit(2)
    interrupts, flags, options = InterruptHandler(), [], {}
    try:
        interrupts.install()
        flags = list_flags(arguments[0])
        _check_flags(arguments, flags)
        command, bound, _ = app.parse_args(arguments)
        options = bound.kwargs
        with _log_to_stdout(flags):
            command(*bound.args, **options)
        sys.stdout.flush()
    except BaseException as error:
        interrupts.is_enabled = False
        # A signal to the process group also ends the workers and other ranks, which may raise first.
        if interrupts.signal_number or isinstance(error, KeyboardInterrupt):
            if is_main_process():
                print(f"\nStopped.{format_resume_hint(arguments, options, error)}", file=sys.stderr)
            sys.exit(128 + (interrupts.signal_number or signal.SIGINT))
        if isinstance(error, BrokenPipeError):  # as in `psyolo info | head`
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)  # 128 + SIGPIPE
        if isinstance(error, UserError | OSError | CycloptsError):
            sys.exit(f"Error: {replace_names_with_flags(str(error), flags)}")
        if is_out_of_memory(error):
            sys.exit("Error: Out of memory.")
        raise
    finally:
        if not interrupts.signal_number:
            interrupts.uninstall()


def list_flags(command_name: str) -> list[str]:
    """Return the long options of a command, without --help and --version."""
    if command_name.startswith("-") or command_name not in app:
        return []
    parameters = app[command_name].assemble_argument_collection()
    return [name for parameter in parameters for name in parameter.names if name.startswith("--")]


def replace_names_with_flags(message: str, flags: Collection[str]) -> str:
    """Replace each backticked Python name in `message` with its flag, if that is one of `flags`."""
    return re.sub(
        r"`([\w.]+)`", lambda match: flag if (flag := format_flag(match[1])) in flags else match[0], message
    )


def _check_flags(arguments: Sequence[str], flags: list[str]) -> None:
    """Reject an unknown option before parsing, where its value would be taken for a positional argument."""
    for argument in takewhile(lambda argument: argument != "--", arguments if flags else ()):
        name = argument.partition("=")[0]
        if name.startswith("--") and name not in [*flags, "--help", "--version"]:
            # `--patience` most likely means `--train.patience`, although their edit distance is large.
            dotted = " or ".join([flag for flag in flags if f".{name[2:]}" in flag][:2])
            suggestion = f"Did you mean {dotted}?" if dotted else format_suggestion(name, flags)
            raise UserError(f"Unknown option {name}. {suggestion}")


class _StdoutHandler(logging.Handler):
    """Prints records. Unlike StreamHandler, it lets BrokenPipeError end the command."""

    def __init__(self, flags: Collection[str]) -> None:
        super().__init__()
        self.flags = flags

    def emit(self, record: logging.LogRecord) -> None:
        print(replace_names_with_flags(self.format(record), self.flags), flush=True)


@contextmanager
def _log_to_stdout(flags: Collection[str]) -> Iterator[None]:
    """Print psyolo's log messages within the block: INFO on the main process, WARNING on other ranks."""
    logger, handler = logging.getLogger("psyolo"), _StdoutHandler(flags)
    previous_level = logger.level
    logger.setLevel(logging.INFO if is_main_process() else logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
