"""The resume hint and SIGHUP. tests/integration/test_stopping.py interrupts real runs."""

import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import psyolo
from psyolo.cli.interrupts import format_resume_hint
from psyolo.errors import TrainingInterrupted
from tests.support.factories import run_cli

PYTHON = shlex.quote(sys.executable)


@pytest.mark.parametrize(
    ("world_size", "local_world_size", "launcher"),
    [
        ("1", "1", f"epoch:\n  {PYTHON}"),
        ("4", "4", f"epoch:\n  {PYTHON} -m torch.distributed.run --nproc-per-node=4"),
        ("4", "2", "on each machine as before, with:\n "),
    ],
)
def test_resume_hint_matches_launcher(monkeypatch, capsys, world_size, local_world_size, launcher):
    monkeypatch.setitem(vars(psyolo), "train", Mock(side_effect=KeyboardInterrupt))
    for name, value in {
        "LOCAL_RANK": "0",
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": local_world_size,
    }.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="130"):
        run_cli("train", "--data", "dataset", "--out", "run", "--", "ps-yolo-n")
    expected = f"{launcher} -m psyolo train --data dataset --out run --resume -- ps-yolo-n\n"
    assert capsys.readouterr().err.endswith(expected)


@pytest.mark.parametrize(
    ("command", "options", "expected"),
    [
        ("train n", {}, "train n --out 'runs/a b' --resume"),
        ("train n --out run --resume", {"out": Path("run"), "resume": True}, "train n --out run --resume"),
        ("reproduce table1", {}, "reproduce table1"),
    ],
)
def test_resume_hint_adds_only_missing_flags(command, options, expected):
    hint = format_resume_hint(command.split(), options, TrainingInterrupted(Path("runs/a b")))
    assert hint.splitlines()[-1] == f"  {PYTHON} -m psyolo {expected}"


@pytest.mark.parametrize("command", ["train n", "predict weights image"])
def test_resume_hint_is_empty_without_run_directory(command):
    assert format_resume_hint(command.split(), {}, KeyboardInterrupt()) == ""


def test_sighup_ignored_by_nohup_stays_ignored(monkeypatch):
    predict = Mock(side_effect=lambda *args, **kwargs: signal.raise_signal(signal.SIGHUP))
    monkeypatch.setitem(vars(psyolo), "predict", predict)
    previous_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        run_cli("predict", "weights", "image.jpg")
    finally:
        signal.signal(signal.SIGHUP, previous_handler)
    predict.assert_called_once()


HANGUP_SCRIPT = """
import logging, pathlib, signal, sys, time, psyolo
from psyolo.cli.main import main

def check(*args, **kwargs):
    try:
        print("ready\\n", end="", flush=True)
        for _ in range(6000):  # one long sleep would miss a signal that arrives just before it
            time.sleep(0.01)
    finally:
        logging.getLogger("psyolo").info("cleaning up")
        pathlib.Path(sys.argv[1]).touch()

signal.signal(signal.SIGHUP, signal.SIG_DFL)
psyolo.check = check
main(["check", "dataset"])
"""


def test_sighup_from_closed_terminal_runs_cleanup(tmp_path):
    terminal, stream = os.openpty()
    command = [sys.executable, "-c", HANGUP_SCRIPT, tmp_path / "cleaned"]
    with subprocess.Popen(command, stdout=stream, stderr=stream) as process:
        os.close(stream)
        with os.fdopen(terminal, "rb") as output:
            assert output.readline() == b"ready\r\n"
        process.send_signal(signal.SIGHUP)
        assert process.wait(30) == 128 + signal.SIGHUP
    assert (tmp_path / "cleaned").exists()
