#!/usr/bin/env python3
"""Run the GPU tests, trainings and speed comparisons in order, within a time limit, and tabulate them.

A row starts only if its estimated duration fits in the remaining minutes. The same command continues an
interrupted campaign: finished rows are kept in --out, and trainings resume.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from support import baseline
from support.datasets import write_subset, write_yolo_dataset
from support.timing import run_process
from tabulate import tabulate

from psyolo.checkpoint.run_directory import RunDirectory
from psyolo.utils.file_io import read_json, write_atomic, write_json

REPOSITORY = baseline.TOOLS_DIRECTORY.parent
PAGE_BLOCK_PATTERN = re.compile(r"(?<=<!-- gpu-campaign -->\n).*?(?=<!-- /gpu-campaign -->)", re.DOTALL)
TWO_CORE_STEP = 4  # on two cores, both sides use every fourth image, since a baseline epoch takes minutes
Tables = dict[str, list[dict[str, Any]]]  # title -> rows


def run_psyolo(args: argparse.Namespace, *arguments: Any, prefix: tuple[str, ...] = ()) -> None:
    run_process([*prefix, sys.executable, "-m", "psyolo", *arguments, "--device", args.device], os.environ)


def run_tests(args: argparse.Namespace) -> Tables:
    command = [sys.executable, "-m", "pytest", "-q", "tests/cuda", "--confcutdir=tests/cuda"]
    environment = os.environ | {"PSYOLO_TEST_DEVICE": args.device}
    result = subprocess.run(command, cwd=REPOSITORY, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stdout + result.stderr)
    return {
        "Tests": [{"Suite": "`tests/cuda`", "Result": result.stdout.splitlines()[-1].partition(" in ")[0]}]
    }


def train_config(name: str, minutes: float | None, args: argparse.Namespace) -> Tables:
    """Train for `minutes`, or else the config's epochs, and score the last weights on val in float32."""
    run, metrics_path = RunDirectory(args.out / name), args.out / name / "last-metrics.json"
    options = ["--train.minutes", minutes, "--train.validate-every", 10**6] if minutes else []
    if args.rehearse:
        options = ["--train.minutes", 0.02, "--imgsz", 128, "--batch", 4]
    options += ["--train.loader", "device"]  # `auto` compiles from ten minutes on, out of the budget
    run_psyolo(args, "train", name, "--data", args.data, "--out", run.path, "--resume", *options)
    run_psyolo(args, "eval", run.last_path, "--data", args.data, "--json", metrics_path)
    metrics, rows = read_json(metrics_path), run.read_results()
    row = {"Config": f"`{name}`", "Card": run.read_config()["hardware"]["device"], "Epochs": len(rows)}
    row["Minutes"] = f"{sum(row['seconds'] or 0 for row in rows) / 60:.1f}"
    for protocol, values in metrics.items():
        row[f"`{protocol}` AP / AP50"] = f"{100 * values['AP']:.1f} / {100 * values['AP50']:.1f}"
    return {"Accuracy": [row]}


def compare_speed(scale: str, core_count: int | None, args: argparse.Namespace) -> Tables:
    """Time whole epochs of YOLO11 with validation on both sides, leaving out each side's first epoch."""
    cores = sorted(os.sched_getaffinity(0))[:core_count]
    prefix = ("taskset", "--cpu-list", ",".join(map(str, cores)))
    image_size, batch_size = (96, 4) if args.rehearse else (640, 32)
    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        data = write_subset(args.data, TWO_CORE_STEP, directory / "subset") if core_count else args.data
        run = RunDirectory(args.out / f"speed-{scale}-{len(cores)}")
        shutil.rmtree(run.path, ignore_errors=True)  # a timed run is repeated, not resumed
        options = ["--epochs", 4, "--imgsz", image_size, "--batch", batch_size]
        options += ["--train.loader", "device", "--train.compile", args.compile]
        run_psyolo(
            args, "train", f"yolo11-{scale}", "--data", data, "--out", run.path, *options, prefix=prefix
        )
        seconds = statistics.mean(row["seconds"] or 0 for row in run.read_results()[1:])

        settings = baseline.TRAIN_SETTINGS["best"] | {"epochs": 2, "imgsz": image_size, "batch": batch_size}
        settings |= {"data": str(write_yolo_dataset(data, directory / "yolo")), "project": str(directory)}
        settings |= {"device": args.device, "workers": len(cores), "amp": not args.rehearse and "bf16"}
        # On two cores, the baseline waits for its loader, and compiling would only take minutes.
        settings["compile"] = args.compile.startswith("inductor") and not core_count
        baseline_seconds = baseline.call_function(
            args.baseline_python,
            "baseline_benchmarks.time_last_epoch",
            directory,
            model=f"yolo11{scale}.yaml",
            settings=settings,
            cores=cores,
        )[0]
    row = {
        "Config": f"`yolo11-{scale}`",
        "Card": run.read_config()["hardware"]["device"],
        "Cores": len(cores),
    }
    row["Data"] = f"1/{TWO_CORE_STEP}" if core_count else "all"
    row |= {"psyolo, s": f"{seconds:.2f}", "Ultralytics, s": f"{baseline_seconds:.2f}"}
    return {"Epoch with validation": [row | {"Ratio": f"{baseline_seconds / seconds:.1f}×"}]}


def reproduce_table(name: str, args: argparse.Namespace) -> Tables:
    options = ["--epochs", 1, "--imgsz", 64, "--batch", 4, "--resamples", 100] if args.rehearse else []
    options += ["--train.loader", "device"]
    run_psyolo(args, "reproduce", name, "--data", args.data, "--out", args.out / "studies", *options)
    return {
        "Studies": [{"Study": f"`{name}`", "Result": "finished; its report is in the campaign's `studies`"}]
    }


# Name -> estimated minutes on an H100, and the function.
ROWS: dict[str, tuple[float, Callable[[argparse.Namespace], Tables]]] = {
    "tests": (2, run_tests),
    "plus-n": (6, partial(train_config, "ps-yolo-plus-n", 5)),
    **{f"speed-{scale}": (7, partial(compare_speed, scale, None)) for scale in "ns"},
    **{f"speed-{scale}-2-cores": (3, partial(compare_speed, scale, 2)) for scale in "ns"},
    "plus-s": (11, partial(train_config, "ps-yolo-plus-s", 10)),
    "paper": (25, partial(train_config, "ps-yolo-n", None)),
    **{name: (240, partial(reproduce_table, name)) for name in ("table1", "table7")},
}


def format_tables(output_directory: Path) -> str:
    """Return the results of the finished rows as Markdown."""
    tables: Tables = {}
    for path in filter(Path.exists, (output_directory / f"{name}.json" for name in ROWS)):
        for title, rows in read_json(path).items():
            tables.setdefault(title, []).extend(rows)
    return "".join(
        f"**{title}**\n\n{tabulate(rows, 'keys', 'github', disable_numparse=True)}\n\n"
        for title, rows in tables.items()
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="all of VisDrone")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-campaign"), help="runs and row results")
    parser.add_argument("--minutes", type=float, default=70, help="the time limit")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS), help="the rows to run")
    parser.add_argument("--compile", default="inductor-cuda-graphs", help="train.compile of the speed rows")
    parser.add_argument("--page", type=Path, help="a Markdown page whose gpu-campaign block gets the tables")
    parser.add_argument("--rehearse", action="store_true", help="run tiny versions of the rows on the CPU")
    baseline.add_python_option(parser, baseline.SPEED_VERSION)
    args = parser.parse_args()
    if args.rehearse and args.page:
        parser.error("a rehearsal has no figures for --page")
    args.device = "cpu" if args.rehearse else "cuda"
    if args.rehearse:
        args.compile, args.out = "off", args.out / "rehearsal"
    deadline = time.monotonic() + 60 * args.minutes
    for name in args.rows:
        (estimated_minutes, run_row), path = ROWS[name], args.out / f"{name}.json"
        if (
            not path.exists()
            and time.monotonic() + (0 if args.rehearse else 60 * estimated_minutes) < deadline
        ):
            write_json(path, run_row(args))
        print(
            f"{name}: {json.dumps(read_json(path)) if path.exists() else 'does not fit in --minutes'}",
            flush=True,
        )
    write_atomic(args.out / "figures.md", tables := format_tables(args.out))
    if args.page and tables:
        write_atomic(args.page, PAGE_BLOCK_PATTERN.sub(lambda _: f"\n{tables}", args.page.read_text("utf-8")))


if __name__ == "__main__":
    main()
