"""Printing of a command's report, and its `--json` file."""

from pathlib import Path
from typing import Any

from psyolo.errors import UserError
from psyolo.utils.file_io import check_output_paths, read_json, write_json
from psyolo.utils.launch import is_main_process

# The top-level keys by which each kind of report is recognized on a rerun.
_REPORT_KEYS = {
    "check": [{"format", "class_names", "splits", "figures"}],
    "eval": [{"coco", "visdrone", "paper"}],
    "export": [{"path", "score", "box_pixels"}],
    "compare": [{"groups", "comparisons", "resamples"}],
    "bench": [{"image", "models", "hardware"}],
    "info": [{"name", "stages", "frame_gflops"}, {"ps-yolo-n", "yolo11-n"}],
}
_MAX_REPORT_BYTES = 100_000_000


class ReportWriter:
    """Writes the report of `command`. Create it before the work starts, as it validates `json_path`.

    `other_paths` are the command's inputs and other outputs.
    """

    def __init__(self, command: str, json_path: Path | None, *other_paths: str | Path | None) -> None:
        self.command, self.json_path = command, json_path
        check_output_paths(other_paths, [json_path], self._is_earlier_report)

    def write_report(self, text: str, report: Any) -> None:
        """On the main process, print `text` and write `report` to `json_path`."""
        if is_main_process():
            print(text)
            if self.json_path:
                # The command may have created the path since, as in `export --json` with the default `out`.
                check_output_paths([], [self.json_path], self._is_earlier_report)
                write_json(self.json_path, report)

    def _is_earlier_report(self, path: Path) -> bool:
        path = path.resolve()
        if path.stat().st_size == 0:  # as mktemp creates it; an empty .txt labels an image without objects
            return path.suffix.lower() != ".txt"
        if path.name == "metrics.json" and any(path.parent.glob("*.safetensors")):
            return False  # a run's metrics have the keys of eval's report
        try:
            content = read_json(path, _MAX_REPORT_BYTES)
        except UserError:
            return False
        return isinstance(content, dict) and any(keys <= set(content) for keys in _REPORT_KEYS[self.command])
