"""Linear warmup and decay of the optimizer's hyperparameters, by step count or by a time budget."""

import time
from dataclasses import dataclass

from psyolo.config.experiment import TrainConfig
from psyolo.utils.distributed import SINGLE_PROCESS, DistributedContext

_MAX_WARMUP_FRACTION = 0.1  # of a run whose lr is updated per batch, for `warmup_min_batches`


@dataclass(frozen=True)
class StepHyperparameters:
    lr: float
    bias_lr: float
    momentum: float
    accumulation_steps: int  # batches per optimizer update


class Scheduler:
    """Maps a step, the number of batches trained so far, to a position in the schedule.

    The schedule has `config.epochs * batches_per_epoch` steps. With `config.minutes`, the position follows
    the elapsed time instead of the step.
    """

    def __init__(
        self, config: TrainConfig, batches_per_epoch: int, distributed: DistributedContext = SINGLE_PROCESS
    ) -> None:
        self.config, self.batches_per_epoch, self.distributed = config, batches_per_epoch, distributed
        self.total_steps = config.epochs * batches_per_epoch
        self.start_clock(0)

    def start_clock(self, elapsed_seconds: float) -> None:
        """Start charging the time budget, of which `elapsed_seconds` were used before a resume."""
        self.elapsed_seconds, self._start_time = elapsed_seconds, time.monotonic() - elapsed_seconds

    def update_clock(self) -> None:
        """Set `elapsed_seconds` from rank 0's clock, so that all ranks stop at the same step."""
        if self.config.minutes:
            seconds = time.monotonic() - self._start_time
            self.elapsed_seconds = self.distributed.run_on_main_process(lambda: seconds)

    def get_position(self, step: int) -> float:
        """Return the position in the schedule, from 0 to `total_steps`."""
        minutes = self.config.minutes
        return min(self.elapsed_seconds / (60 * minutes), 1) * self.total_steps if minutes else step

    def get_schedule_epoch(self, epoch: int) -> float:
        """Return the position at the start of the zero-based `epoch`, from 0 to `config.epochs`."""
        return self.get_position(epoch * self.batches_per_epoch) / self.batches_per_epoch

    def is_finished(self, step: int) -> bool:
        return self.get_position(step) >= self.total_steps

    def compute_hyperparameters(self, step: int) -> StepHyperparameters:
        """Return the hyperparameters for the batch that follows `step` trained batches."""
        config, position = self.config, self.get_position(step)
        epoch = position / self.batches_per_epoch
        if config.lr_update_interval == "epoch":
            epoch = position // self.batches_per_epoch
        hold_fraction = config.lr_hold_fraction
        decay_fraction = max(epoch / config.epochs - hold_fraction, 0) / (1 - hold_fraction)
        lr = config.learning_rate * _interpolate_linear(1, config.final_lr_factor, decay_fraction)
        warmup_fraction = 1.0
        if config.warmup_epochs:
            warmup_steps = max(round(config.warmup_epochs * self.batches_per_epoch), 1)
            batch_fraction = step / max(config.warmup_min_batches, 1)
            if config.lr_update_interval == "batch":  # the paper's per-epoch schedule has no such limit
                batch_fraction = max(batch_fraction, position / (_MAX_WARMUP_FRACTION * self.total_steps))
            warmup_fraction = min(position / warmup_steps, batch_fraction, 1)
        accumulation = _interpolate_linear(1, config.nominal_batch_size / config.batch_size, warmup_fraction)
        return StepHyperparameters(
            lr=_interpolate_linear(0, lr, warmup_fraction),
            bias_lr=_interpolate_linear(config.warmup_bias_lr, lr, warmup_fraction),
            momentum=_interpolate_linear(config.warmup_momentum, config.momentum, warmup_fraction),
            accumulation_steps=max(1, round(accumulation)),
        )


def _interpolate_linear(start: float, end: float, fraction: float) -> float:
    return start * (1 - fraction) + end * fraction
