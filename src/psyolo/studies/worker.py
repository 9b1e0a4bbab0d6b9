"""Entry point of the subprocess that trains one job. It exits with its parent, even if that is killed."""

import importlib.util
import json
import logging
import signal
import sys
from pathlib import Path
from typing import Any

from psyolo.config.experiment import Experiment
from psyolo.config.loader import USER_MODULES, load_user_module
from psyolo.errors import UserError, format_error
from psyolo.studies.executor import FAILURE_FILE
from psyolo.training.run import run_training
from psyolo.utils.config import config_from_dict
from psyolo.utils.file_io import write_atomic
from psyolo.utils.host import disable_malloc_trim
from psyolo.utils.imports import disable_telemetry
from psyolo.utils.launch import exit_on_stdin_close


def main(job_spec: dict[str, Any]) -> None:
    """Start or resume the run that `job_spec` describes. On failure, write the message to FAILURE_FILE."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets Ctrl-C too, and then closes stdin
    exit_on_stdin_close()  # checkpoints are written atomically, so no cleanup is needed
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
    logging.getLogger("psyolo").setLevel(job_spec["log_level"])
    disable_malloc_trim()
    disable_telemetry()  # a custom module may import albumentations
    sys.path[:] = job_spec["sys_path"]
    output_directory = Path(job_spec["output_directory"])
    try:
        for name, path in job_spec["modules"].items():
            if importlib.util.find_spec(name):
                importlib.import_module(name)  # runs once, even if another of the modules imports it
                USER_MODULES[name] = Path(path)
            else:
                load_user_module(Path(path))
        experiment, name = config_from_dict(Experiment, job_spec["experiment"]), job_spec["name"]
        run_training(experiment, job_spec["data"], output_directory, name=name, resume=True, overrides={})
    except Exception as error:
        write_atomic(output_directory / FAILURE_FILE, format_error(error))
        if isinstance(error, UserError):
            sys.exit(1)
        raise


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
