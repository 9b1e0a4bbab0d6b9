"""Training, scoring and predicting open no connection, including during the imports of their libraries."""

import os
import shlex
import socket
import sys
from pathlib import Path

import pytest

from tests.support.factories import drop_replaced_flags
from tests.support.processes import make_train_arguments, run_process

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only forked workers inherit the audit hook")


def run_audited(log_path, *commands):
    """Run CLI commands in a process that blocks socket calls and records them in `log_path`."""
    script = Path(__file__).parents[1] / "support" / "socket_audit.py"
    # conftest.py sets this variable, but the process under test must set it itself.
    environment = {name: value for name, value in os.environ.items() if name != "NO_ALBUMENTATIONS_UPDATE"}
    command_lines = [shlex.join(drop_replaced_flags(command)) for command in commands]
    return run_process(sys.executable, script, log_path, *command_lines, env=environment)


def test_train_eval_and_predict_open_no_connection(synthetic_dataset, tmp_path):
    log_path, weights = tmp_path / "attempts.txt", tmp_path / "run" / "best.safetensors"
    status, output = run_audited(
        log_path,
        [*make_train_arguments(synthetic_dataset, weights.parent), "--train.epochs=1", "--train.workers=1"],
        ["eval", weights, "--data", synthetic_dataset, "--json", tmp_path / "scores.json"],
        [
            "predict",
            weights,
            synthetic_dataset / "VisDrone2019-DET-val" / "images",
            "--out",
            tmp_path / "predictions",
        ],
    )
    assert status == 0, output
    assert (tmp_path / "scores.json").exists() and (tmp_path / "predictions" / "detections.json").exists()
    assert not log_path.exists(), log_path.read_text()


def test_audit_hook_records_and_blocks_connection(tmp_path):
    log_path, config = tmp_path / "attempts.txt", tmp_path / "connect.py"
    with socket.create_server(("127.0.0.1", 0)) as server:
        config.write_text(f"import socket\nsocket.socket().connect({server.getsockname()})\n")
        run_audited(log_path, ["train", config, "--data", tmp_path])
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "socket.connect" in log_path.read_text()
