"""Runs the CLI, and injects a fault before the Nth call of a hook: FAULT HOOK CALL_NUMBER ARGUMENT..."""

import multiprocessing
import os
import signal
import sys
import threading
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))  # run as a script, it cannot import `tests`

from psyolo.cli.main import main
from psyolo.data.loader import HostBatchLoader
from psyolo.training.step import TrainStep
from tests.support.processes import patch_nth_call

HOOKS = {"step": (TrainStep, "step"), "fsync": (os, "fsync")}


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def freeze_workers_and_kill_process():
    for worker in multiprocessing.active_children():
        os.kill(worker.pid, signal.SIGSTOP)
    kill_process()


def raise_sigint_in_finalizer():
    """Python discards exceptions raised in `__del__`, including the KeyboardInterrupt of a signal handler."""

    class InterruptingFinalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    InterruptingFinalizer()
    wait_for_signal()


def signal_process_group(signal_number):
    try:
        os.killpg(0, signal_number)
        wait_for_signal()
    finally:
        signal.raise_signal(signal_number)  # a second signal, during the cleanup


def wait_for_signal():
    while True:
        threading.Event().wait(0.05)


def block_in_third_epoch(self, epoch, *args, load_batch=HostBatchLoader.load_batch):
    return threading.Event().wait() if epoch == 2 else load_batch(self, epoch, *args)


FAULTS = {
    "kill": kill_process,
    "freeze-workers-and-kill": freeze_workers_and_kill_process,
    "ctrl-c": lambda: signal_process_group(signal.SIGINT),
    "sigterm": lambda: signal_process_group(signal.SIGTERM),
    "ctrl-c-in-a-finalizer": raise_sigint_in_finalizer,
}

if __name__ == "__main__":
    fault, hook, call_number, *arguments = sys.argv[1:]
    if fault == "freeze-workers-and-kill":
        HostBatchLoader.load_batch = block_in_third_epoch  # PyTorch's watchdog ends only idle orphans
    patch_nth_call(pytest.MonkeyPatch(), *HOOKS[hook], int(call_number), FAULTS[fault])
    main(arguments)
