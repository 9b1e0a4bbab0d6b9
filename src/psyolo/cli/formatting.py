"""Formats the reports of the api functions as terminal text."""

import textwrap
from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from tabulate import tabulate

from psyolo.config.experiment import Experiment
from psyolo.pretrained import list_pretrained
from psyolo.studies import grids
from psyolo.studies.interval_formatting import INTERVAL_HEADINGS, INTERVALS_EXPLAINED, format_interval_cells
from psyolo.utils.config import format_flag, format_value
from psyolo.utils.text import format_count

Report = Mapping[str, Any]

_PROTOCOL_DESCRIPTIONS = {
    "coco": "pycocotools' protocol; the primary metric",
    "visdrone": "the official toolkit's protocol, which excludes ignored regions",
    "paper": "Ultralytics 8.3's protocol, which credits recall never reached; only to compare with papers",
}
_COUNT_KEYS = ("images", "images_without_objects", "max_objects_per_image", "crowds", "ignored_regions")


def format_metrics(metrics: Mapping[str, Report]) -> str:
    """Format one table per evaluation protocol, then the scores of each size band and of each class."""
    weather = metrics["coco"].get("weather")
    lines = ["", f"Scores in percent, in simulated {weather}" if weather else "Scores in percent"]
    for protocol, scores in metrics.items():
        keys = [key for key in scores if key[0].isupper()]
        table = _format_table([["", *keys], ["", *(_format_percent(scores[key]) for key in keys)]])
        lines += ["", f"{protocol}: {_PROTOCOL_DESCRIPTIONS[protocol]}", table]
        if recall := scores["recall_lost_to_cap"]:
            lines.append(f"  Objects beyond the cap on detections cost {100 * recall:.2f} points of recall.")
    coco, paper = metrics["coco"], metrics.get("paper", {})
    # A resumed run's saved metrics may lack the size bands, the counts, and P and R by class.
    if "aitod_AP" in coco:
        columns = {"AP": coco["aitod_AP"], "AP50": coco["aitod_AP50"]}
        lines += ["", _format_breakdown("coco, by AI-TOD size", coco["aitod_instances"], columns)]
    columns = {"AP": coco["per_class_AP"], "AP50": coco["per_class_AP50"]}
    columns |= {f"paper {key}": paper[f"per_class_{key}"] for key in "PR" if f"per_class_{key}" in paper}
    return "\n".join(
        [*lines, "", _format_breakdown("coco, by class", coco.get("per_class_instances"), columns)]
    )


def format_configs(experiments: Mapping[str, Experiment]) -> str:
    """Format the components of each named config."""
    fields = ("family", "scale", "block", "attention", "neck", "head")
    rows = [
        [name, *(getattr(config.model, field) for field in fields), "on" if config.loss.nwd else "off"]
        for name, config in experiments.items()
    ]
    return (
        f"{_format_table([['config', *fields, 'NWD'], *rows])}\n\n"
        f"Pretrained models: {', '.join(list_pretrained())}.\n`psyolo info NAME` describes either kind."
    )


def format_model_report(report: Report) -> str:
    """Format the parameters and GFLOPs of each stage, then the settings as flags."""
    rows = [
        [name, f"{stage['parameters']:,}", f"{stage['gflops']:.2f}", f"{stage['true_gflops']:.2f}"]
        for name, stage in {**report["stages"], "total": report}.items()
    ]
    lines = [
        f"{report['name']}: {format_count(len(report['class_names']), 'class')}, 640x640, BatchNorm fused\n",
        _format_table([["stage", "parameters", "GFLOPs", "true GFLOPs"], *rows]),
        "\nGFLOPs count convolutions only, as the paper does; true GFLOPs add matrix products.",
        f"A 1920x1080 frame runs at {_format_size(report['frame_input'])}, "
        f"for {report['frame_gflops']:.2f} true GFLOPs.\n",
    ]
    for section in ("model", "loss", "augment", "train"):
        if settings := report.get(section):
            flags = (f"{format_flag(f'{section}.{key}')}={format_value(settings[key])}" for key in settings)
            lines.append(_wrap_text(" ".join(flags)))
    return "\n".join(lines)


def format_check_report(report: Report) -> str:
    """Format the statistics of a dataset with one column per split, then its warnings."""
    splits, size = report["splits"], f"{report['image_size']} px"

    def make_row(title: str, *keys: str) -> list[str]:
        return [title, *(f"{reduce(getitem, keys, split):,}" for split in splits.values())]

    rows = [["", *splits], *(make_row(key.replace("_", " "), key) for key in [*_COUNT_KEYS, "objects"])]
    rows += [make_row(f"  {name}", "by_class", name) for name in report["class_names"]]
    for key in ("small", "medium", "large"):
        rows.append(make_row(f"{key} objects, by COCO's areas", "by_size", key))
    for key in ("5", "50", "95"):
        rows.append(make_row(f"size at {size}, percentile {key}", "size_percentiles_at_input", key))
    rows.append(make_row(f"too small for a positive at {size}", "unassignable_objects"))
    title = f"A {report['format']} dataset with {format_count(len(report['class_names']), 'class')}"
    lines = [title, "", _format_table(rows), ""]
    for name, split in splits.items():
        lines += [f"{name}: {warning}: {count:,}" for warning, count in split["notes"].items()]
    lines += [f"{name} cannot be scored: {reason}" for name, reason in report["unreadable_splits"].items()]
    if intensity_range := report["intensity_range"]:
        from psyolo.data.image_io import format_intensity_range  # imports cv2

        lines.append(format_intensity_range(intensity_range))
    if duplicates := report["train_val_duplicates"]:
        lines.append(
            f"Also in train, which inflates the scores: {format_count(len(duplicates), 'val image')}"
        )
        lines += [f"  {pair['val']} is {pair['train']}" for pair in duplicates[:10]]
    else:
        lines.append("No val image is also in train.")
    return "\n".join([*lines, f"Labeled samples and statistics are in {Path(report['figures'][0]).parent}"])


def format_study(table: Report) -> str:
    """Format a study's results, notes, scores by class and comparisons."""
    marks = {grids.CHECK_MARK: "yes", grids.CROSS_MARK: "no"}  # Windows code pages lack the marks
    rows = [[marks.get(cell, cell) for cell in row] for row in grids.build_results_grid(table).rows]
    lines = ["", table["title"], "", _format_table(rows), "", *map(_wrap_text, grids.list_notes(table))]
    if per_class := grids.build_per_class_grid(table):
        lines += ["", grids.PER_CLASS_TITLE, _format_table(per_class.rows)]
    if comparisons := grids.build_comparisons_grid(table):
        lines += ["", _format_table(comparisons.rows), "", _wrap_text(INTERVALS_EXPLAINED)]
    return "\n".join(lines)


def format_comparison(report: Report) -> str:
    """Format the score differences and the differing settings of each group against the baseline."""
    groups, lines = {group["name"]: group for group in report["groups"]}, []

    def format_mean(name: str, key: str) -> str:
        score = groups[name]["scores"][key]
        return f"{100 * score['mean']:.2f}" + ("" if score["std"] is None else f" ± {100 * score['std']:.2f}")

    def format_title(name: str) -> str:
        seeds = groups[name]["seeds"]
        return f"{name} (mean ± deviation of seeds {', '.join(map(str, seeds))})" if len(seeds) > 1 else name

    for comparison in report["comparisons"]:
        names = comparison["baseline"], comparison["name"]
        rows = [["", "A", "B", *INTERVAL_HEADINGS]]
        for key, score in comparison["scores"].items():
            means = [format_mean(name, key) for name in names]
            rows.append([key.replace("/", " "), *means, *format_interval_cells(score)])
        lines += ["", f"A: {format_title(names[0])}", f"B: {format_title(names[1])}", _format_table(rows)]
        if differences := comparison["settings"]:
            rows = [
                [format_flag(name) if "." in name else name, *map(format_value, values)]
                for name, values in differences.items()
            ]
            lines += ["", _format_table([["What differs", "A", "B"], *rows])]
        elif differences is not None:
            lines += ["", "Their settings are the same."]
    images = format_count(report["images"], f"{report['split']} image")
    note = f"{report['resamples']:,} resamples of the {images}."
    if report["selected_on_val"]:
        note += (
            " Each run's weights were selected on val, which inflates their score there; --last avoids it."
        )
    return "\n".join([*lines, "", _wrap_text(f"{note} {INTERVALS_EXPLAINED}")])


def format_benchmark(report: Report) -> str:
    """Format size, latency, throughput and memory with one column per model."""
    columns = [_format_benchmark_column(model) for model in report["models"]]
    table = _format_table([[title, *(column[title] for column in columns)] for title in columns[0]])
    hardware = f"{report['hardware']['device']}; torch {report['versions']['torch']}"
    return f"{hardware}\nImage: {report['image']['source']}, {_format_size(report['image'])}\n\n{table}"


def format_export_report(report: Report) -> str:
    """Format the differences between an export and the PyTorch model."""
    text = (
        f"Saved {report['path']}. Against PyTorch, scores differ by at most {report['score']:.1e}, "
        f"and boxes by {report['box_pixels']:.1e} input pixels."
    )
    if nms := report.get("nms"):
        settings = ", ".join(f"{name} {value:g}" for name, value in nms.items() if value is not None)
        text += f"\nNMS is inside, with {settings}."
        text += " Both models are scored with these, which lowers AP." * ("coco" in report)
    rows = [
        [name, *(f"{100 * score:.2f}" for score in scores.values())]
        for name, scores in (report.get("coco") or {}).items()
    ]
    return f"{text}\n\n{_format_table([['coco on val', 'AP', 'AP50'], *rows])}" if rows else text


def _format_breakdown(title: str, counts: Report | None, columns: Mapping[str, Report]) -> str:
    """Format the instance `counts` and score `columns` of each class or size band that has objects."""
    rows = [[title, *(["instances"] if counts else []), *columns]]
    for name in (name for name, ap in columns["AP"].items() if ap is not None):
        scores = (_format_percent(column[name]) for column in columns.values())
        rows.append([name, *([f"{counts[name]:,}"] if counts else []), *scores])
    return _format_table(rows)


def _format_benchmark_column(model: Report) -> dict[str, str]:
    """Return one model's cells by row title."""
    cells = {
        "": model["name"],
        "runs in": f"{model['engine']}, {model['precision']}",
        "parameters": f"{model['parameters']:,}",
        "GFLOPs at 640x640, as in the paper": f"{model['gflops']:.2f}",
        "input for this image": _format_size(model["frame_input"]),
        "true GFLOPs at that input": f"{model['frame_gflops']:.2f}",
        "detections": f"{model['detections']}{'' if model['trained'] else ' (untrained)'}",
    }
    for stage, latency in model["latency_ms"].items():
        cells[f"{stage}, ms: median / p95"] = f"{latency['median']:.2f} / {latency['p95']:.2f}"
    for result in model["throughput"]:
        title = f"network at batch {result['batch_size']}: img/s / peak MB"
        cells[title] = f"{result['images_per_second']:.1f} / {round(result['peak_memory_mb'] or 0) or '-'}"
    return cells


def _wrap_text(text: str) -> str:
    return textwrap.fill(text, 110, subsequent_indent="  ", break_on_hyphens=False)


def _format_size(size: Report) -> str:
    return f"{size['width']}x{size['height']}"


def _format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{100 * fraction:.1f}"


def _format_table(rows: Sequence[Sequence[str]]) -> str:
    alignments = ["left", *["right"] * (len(rows[0]) - 1)]
    return tabulate(
        rows, tablefmt="plain", colalign=alignments, disable_numparse=True, preserve_whitespace=True
    )
