"""The base of benchmark.py and benchmark_predict.py: shared inputs, interleaved rounds and the report."""

import argparse
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from psyolo.checkpoint.weights import Weights
from psyolo.utils.device import get_device_name, resolve_device
from psyolo.utils.file_io import write_json
from psyolo.utils.host import disable_malloc_trim
from support import baseline
from support.datasets import write_subset, write_yolo_dataset
from support.layers import list_layers
from support.timing import ProcessUsage

PSYOLO_COMMAND = [sys.executable, "-m", "psyolo"]


@dataclass(frozen=True)
class Measurement:
    workload: str
    baseline: str  # the baseline's library or settings
    unit: str  # higher is better if it ends in "/s"
    psyolo_value: float
    baseline_value: float

    def format_row(self) -> str:
        """Return a Markdown table row, whose ratio is above 1 if psyolo is better."""
        ratio = (self.psyolo_value / self.baseline_value) ** (1 if self.unit.endswith("/s") else -1)
        psyolo_cell = f"{self.psyolo_value:.4g} {self.unit}"
        baseline_cell = f"{self.baseline_value:.4g} {self.unit} ({self.baseline})"
        return f"| {self.workload} | {psyolo_cell} | {baseline_cell} | {ratio:.2f}× |"


class Benchmark:
    """A subclass has one method `measure_WORKLOAD` per workload, which yields Measurements."""

    def __init__(self, args: argparse.Namespace, temporary_directory: Path) -> None:
        self.args, self.temporary_directory = args, temporary_directory
        self.environment = baseline.make_environment(temporary_directory)

    @cached_property
    def baseline_command(self) -> Path:
        return baseline.require_python(self.args.baseline_python).with_name("yolo")

    @cached_property
    def baseline_data(self) -> str:
        """The data.yaml of a copy of --data."""
        return str(write_yolo_dataset(self.args.data, self.temporary_directory / "dataset"))

    @cached_property
    def baseline_weights(self) -> str:
        """The path of --weights, converted to an Ultralytics checkpoint."""
        weights = Weights.read(self.args.weights)
        model = weights.build_model()
        layers_path, output_path = (str(self.temporary_directory / name) for name in ("layers.pt", "yolo.pt"))
        torch.save([layer.state_dict() for layer in list_layers(model, model.head)], layers_path)
        self.call_baseline(
            "baseline_benchmarks.convert_weights",
            layers_path=layers_path,
            model_name=f"yolo11{weights.metadata.model.scale}.yaml",
            class_names=weights.metadata.class_names,
            output_path=output_path,
        )
        return output_path

    def call_baseline(self, qualified_name: str, **arguments: Any) -> tuple[Any, ProcessUsage]:
        python_path = self.args.baseline_python
        return baseline.call_function(python_path, qualified_name, self.temporary_directory, **arguments)


def add_common_options(parser: argparse.ArgumentParser) -> None:
    """Add the options that `run_benchmark` reads, besides `workloads`, --data and --weights."""
    baseline.add_python_option(parser, baseline.SPEED_VERSION)
    parser.add_argument("--every", type=int, default=1, help="use every Nth image of both splits")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved repetitions; rows are medians")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")


def run_benchmark(benchmark_class: type[Benchmark], args: argparse.Namespace) -> None:
    """Measure each of `args.workloads`, and print a Markdown table of the medians."""
    disable_malloc_trim()
    machine = f"{get_device_name(resolve_device(args.device))}; torch {torch.__version__}"
    print(f"{machine}\n\n| Workload | psyolo | Baseline | Ratio |\n|---|---|---|---|", flush=True)
    rows = []
    with tempfile.TemporaryDirectory() as temporary_directory:
        if args.data and args.every > 1:
            args.data = write_subset(args.data, args.every, Path(temporary_directory, "subset"))
        benchmark = benchmark_class(args, Path(temporary_directory))
        for workload in args.workloads:
            rounds = [list(getattr(benchmark, f"measure_{workload}")()) for _ in range(args.rounds)]
            for measurement in map(_compute_median, zip(*rounds, strict=True)):
                print(measurement.format_row(), flush=True)
                rows.append(asdict(measurement))
    if args.json:
        write_json(args.json, {"machine": machine, "rows": rows})


def _compute_median(measurements: Sequence[Measurement]) -> Measurement:
    return replace(
        measurements[0],
        psyolo_value=statistics.median(measurement.psyolo_value for measurement in measurements),
        baseline_value=statistics.median(measurement.baseline_value for measurement in measurements),
    )
