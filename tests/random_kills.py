"""Kill small runs at random times, resume them, and compare each with an uninterrupted run."""

import argparse
import collections
import logging
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # run as a script, it cannot import `tests`

from psyolo.data.synthetic import write_synthetic_dataset
from tests.support.factories import drop_replaced_flags
from tests.support.processes import (
    PROCESS_TIMEOUT_SECONDS,
    assert_same_run,
    count_saved_epochs,
    make_train_arguments,
    parse_logged_epochs,
    run_process,
    start_process,
)

EPOCHS = 6


def make_command(dataset_root, run_directory, worker_count=0):
    options = [f"--train.epochs={EPOCHS}", f"--train.workers={worker_count}", "--resume"]
    arguments = drop_replaced_flags([*make_train_arguments(dataset_root, run_directory), *options])
    return [sys.executable, "-m", "psyolo", *arguments]


def find_partial_file(run_directory, start_time):
    """Return the name of a file whose atomic write began after `start_time` and is incomplete, or None."""
    for path in run_directory.glob(".*.partial"):
        try:
            if path.stat().st_mtime >= start_time:
                return path.name.removeprefix(".").removesuffix(".partial")
        except FileNotFoundError:
            continue
    return None


def start_and_kill(dataset_root, run_directory, rng, epoch_seconds):
    """Return the phase in which SIGKILL arrived, or None if the run finished first."""
    saved_epoch_count, start_time, output = count_saved_epochs(run_directory), time.time(), ""
    target_phase = rng.choices(["startup", "any", "checkpoint"], [1, 4, 5])[0]
    with start_process(*make_command(dataset_root, run_directory, rng.choice([0, 2]))) as process:
        for line in process.stdout:
            output += line
            if line.startswith("val:" if target_phase == "startup" else "Training on"):
                break
        time.sleep(rng.uniform(0, 2 * epoch_seconds))
        if target_phase == "checkpoint":
            while process.poll() is None and not find_partial_file(run_directory, start_time):
                time.sleep(0.001)
        process.kill()
        output += process.stdout.read()  # returns when the workers have exited too
        assert process.wait(PROCESS_TIMEOUT_SECONDS) in (0, -signal.SIGKILL), output
    logged_epochs, first_epoch = parse_logged_epochs(output), saved_epoch_count + 1
    assert logged_epochs == list(range(first_epoch, first_epoch + len(logged_epochs))), output
    assert count_saved_epochs(run_directory) >= saved_epoch_count + len(logged_epochs), output
    if process.returncode == 0:
        return None
    if file_name := find_partial_file(run_directory, start_time):
        return f"while writing {file_name}"
    return "between writes" if "Training on" in output else "during startup"


def check_random_kills(kill_count, seed, temporary_directory):
    dataset_root, reference_directory = temporary_directory / "scenes", temporary_directory / "reference"
    os.environ["XDG_CACHE_HOME"] = str(temporary_directory / "cache")
    logging.getLogger("tensorboard").setLevel(logging.ERROR)  # its reader warns about every restart
    write_synthetic_dataset(dataset_root, train_count=10, val_count=4)
    status, output = run_process(*make_command(dataset_root, reference_directory))
    assert status == 0, output
    start_time = (reference_directory / "config.json").stat().st_mtime
    epoch_seconds = ((reference_directory / "results.csv").stat().st_mtime - start_time) / EPOCHS

    rng, phase_counts, run_count = random.Random(seed), collections.Counter(), 0
    while phase_counts.total() < kill_count:
        run_count += 1
        run_directory = temporary_directory / f"run-{run_count}"
        while phase_counts.total() < kill_count and not (run_directory / "finished").exists():
            if phase := start_and_kill(dataset_root, run_directory, rng, epoch_seconds):
                phase_counts[phase] += 1
                progress = f"run {run_count}, {count_saved_epochs(run_directory)} epochs saved"
                print(f"Kill {phase_counts.total()}: {progress}, {phase}")
        remaining_epochs = list(range(count_saved_epochs(run_directory) + 1, EPOCHS + 1))
        status, output = run_process(*make_command(dataset_root, run_directory))
        assert (status, parse_logged_epochs(output)) == (0, remaining_epochs), output
        assert_same_run(run_directory, reference_directory)
    print(f"All {run_count} runs are bit-identical to the uninterrupted one, after {kill_count} kills:")
    for phase, count in phase_counts.most_common():
        print(f"{count:4} {phase}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        check_random_kills(args.kills, args.seed, Path(temporary_directory))
