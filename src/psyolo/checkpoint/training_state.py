"""The contents of resume.safetensors."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from psyolo.checkpoint.serialization import read_tensors, write_tensors
from psyolo.errors import UserError
from psyolo.evaluation.evaluator import Metrics

EpochRow = dict[str, Any]  # a row of results.csv


@dataclass(frozen=True)
class StepCounters:
    updates: int  # optimizer steps taken
    pending_batches: int  # batches accumulated since the last one
    scaler: dict[str, Any]  # GradScaler's state_dict; empty without loss scaling


@dataclass
class TrainingHistory:
    rows: list[EpochRow] = field(default_factory=list)  # one per finished epoch
    best_epoch: int = 0  # one-based; 0 for the initial weights, and before the first validation
    best_metrics: Metrics = field(default_factory=dict)
    seconds: float = 0  # used of the time budget

    def add_epoch(self, row: EpochRow, metrics: Metrics, elapsed_seconds: float) -> None:
        """Record a finished epoch. `metrics` is empty without validation; a tie in COCO AP is a new best."""
        self.rows.append(row)
        self.seconds = elapsed_seconds
        if metrics and (not self.best_metrics or metrics["coco"]["AP"] >= self.best_metrics["coco"]["AP"]):
            self.best_epoch, self.best_metrics = len(self.rows), metrics

    def should_stop_early(self, patience: int | None) -> bool:
        """Return whether the last validation came at least `patience` epochs after the best one."""
        last_validated = max((row["epoch"] for row in self.rows if row["coco/AP"] is not None), default=0)
        return patience is not None and last_validated - self.best_epoch >= patience


@dataclass(frozen=True)
class TrainingState:
    """Everything that a run needs to resume after an epoch."""

    tensors: dict[str, Tensor]  # prefixed with "model.", "ema.", "gradient." or an optimizer state's name
    counters: StepCounters
    history: TrainingHistory

    def save(self, path: Path) -> None:
        metadata = {"counters": asdict(self.counters), "history": asdict(self.history)}
        write_tensors(path, "resume state", self.tensors, metadata)

    @classmethod
    def read(cls, path: Path, neck: str) -> "TrainingState":
        """Read the state at `path`. `neck` is the run's `model.neck`, which tensor name migration needs."""
        tensors, metadata = read_tensors(path, "resume state", neck)
        try:
            return cls(tensors, StepCounters(**metadata["counters"]), TrainingHistory(**metadata["history"]))
        except (KeyError, TypeError):
            raise UserError(f"The metadata in {path} is corrupt.") from None
