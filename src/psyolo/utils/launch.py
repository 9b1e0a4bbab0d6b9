"""What a process inherits from its launcher: torchrun's variables and stdin. This imports no torch."""

import os
import threading


def get_rank_and_world_size() -> tuple[int, int]:
    """Return this process's global rank and the number of processes, or (0, 1) without torchrun."""
    if "LOCAL_RANK" not in os.environ:
        return 0, 1
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def is_main_process() -> bool:
    """Return whether this is rank 0, the only rank that prints and writes files."""
    return get_rank_and_world_size()[0] == 0


def get_local_world_size() -> int:
    """Return the number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def exit_on_stdin_close() -> None:
    """Exit without cleanup when the parent closes the stdin pipe or dies. stdin becomes the null device.

    On Windows, a pending read of stdin blocks every other use of that handle, including the startup of a
    child process (CPython issue 78961). The thread therefore reads a duplicate, which no child inherits.
    """
    pipe_descriptor = os.dup(0)
    with open(os.devnull, "rb") as null_device:  # noqa: PTH123
        os.dup2(null_device.fileno(), 0)

    def wait_and_exit() -> None:
        os.read(pipe_descriptor, 1)
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()
