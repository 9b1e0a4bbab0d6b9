import subprocess
import sys

from psyolo.utils import launch

# Loaded by path, which skips the imports of the package.
WORKER_SCRIPT = """
import os, runpy, sys, time
runpy.run_path(sys.argv[1])["exit_on_stdin_close"]()
print(os.path.samestat(os.fstat(0), os.stat(os.devnull)), flush=True)
time.sleep(60)
"""


def test_worker_exits_with_its_pipe_and_leaves_children_no_blocked_stdin():
    command = [sys.executable, "-c", WORKER_SCRIPT, launch.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "True\n" and process.poll() is None
        process.stdin.close()
        assert process.wait(30) == 1
