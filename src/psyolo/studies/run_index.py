"""Lookup of reusable runs by a hash of their settings, data and dependencies."""

import contextlib
import hashlib
import itertools
import json
from collections import ChainMap
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psyolo.checkpoint.run_directory import RunDirectory, reset_runtime_settings
from psyolo.config.experiment import Experiment
from psyolo.config.fingerprint import find_custom_modules, fingerprint_dependencies
from psyolo.errors import UserError
from psyolo.utils.config import config_to_dict, override
from psyolo.utils.file_io import slugify_text
from psyolo.utils.provenance import compute_source_hash


@dataclass(eq=False)
class Job:
    """One training run, shared by all rows that expand to its experiment."""

    name: str
    experiment: Experiment
    run_directory: RunDirectory
    modules: Mapping[str, Path | None]  # the custom code that the worker loads
    failure: str | None = None  # the error message, if training failed

    def has_source_changed(self) -> bool:
        """Return whether psyolo's source differs from the source that started the run."""
        saved = self.run_directory.read_config() if self.run_directory.config_path.exists() else None
        return saved is not None and saved.get("code", {}).get("source_sha256") != compute_source_hash()


class RunIndex:
    """The runs in `directory`, and the jobs that the current studies need on the fingerprinted dataset.

    Keys are computed from each run's migrated config.json and never from its directory name, so runs that
    were renamed, moved in or saved in an older format are reused.
    """

    def __init__(self, directory: Path, data_fingerprints: Mapping[str, str]) -> None:
        self.directory = directory
        self.data_fingerprints = data_fingerprints
        self.jobs: dict[str, Job] = {}
        self._existing_runs: dict[str, RunDirectory] = {}
        for run in (RunDirectory(path.parent) for path in sorted(directory.glob("*/config.json"))):
            with contextlib.suppress(UserError):  # not a psyolo run, or one of a newer format
                saved = run.read_config()
                experiment = run.read_experiment()
                # A run whose batch size was `auto` serves an `auto` row on any device.
                choices = ([{}, {name: "auto"}] for name in saved.get("auto_settings", ()))
                for changes in itertools.product(*choices):
                    variant = override(experiment, ChainMap(*changes))
                    key = self._compute_key(variant, saved["data"], saved.get("inputs", {}))
                    if key not in self._existing_runs or run.is_finished():
                        self._existing_runs[key] = run

    def get_or_create_job(
        self, label: str, experiment: Experiment, config_paths: Collection[Path] = ()
    ) -> Job:
        """Return the one job with these settings, seed, custom code and initial weights.

        `config_paths` are the Python files that define the row's study and its config.
        """
        inputs = fingerprint_dependencies(experiment, config_paths)
        key = self._compute_key(experiment, self.data_fingerprints, inputs)
        if key not in self.jobs:
            seed = experiment.train.seed
            new_run = RunDirectory(self.directory / f"{slugify_text(label)}-seed{seed}-{key[:8]}")
            run, modules = (
                self._existing_runs.get(key, new_run),
                find_custom_modules(experiment, config_paths),
            )
            self.jobs[key] = Job(f"{label}, seed {seed}", experiment, run, modules)
        return self.jobs[key]

    def list_unfinished_jobs(self) -> list[Job]:
        """Return the jobs to start or resume, in the order of their creation."""
        return [job for job in self.jobs.values() if not job.run_directory.is_finished()]

    def _compute_key(self, experiment: Experiment, data: Mapping[str, Any], inputs: Mapping[str, str]) -> str:
        settings = config_to_dict(reset_runtime_settings(experiment))
        # `inputs` is sorted because migration reorders its keys. `settings` is not: transform order matters.
        identity = [settings, [data.get(key) for key in self.data_fingerprints], sorted(inputs.items())]
        return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
