"""One function per command. cyclopts reads its options from the signature and its help from the docstring.

Modules that import torch, numpy or cv2 are imported inside the commands, so that `--help` stays fast.
The commands restate the signatures of the api functions for the same reason.
"""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Group, Parameter

import psyolo
from psyolo.cli import analysis_commands, formatting, options
from psyolo.cli.allocator import tune_allocator
from psyolo.cli.import_command import run_import
from psyolo.cli.prune_command import run_prune
from psyolo.cli.reports import ReportWriter
from psyolo.config.presets import CONFIGS
from psyolo.errors import UserError
from psyolo.utils.config import config_to_dict
from psyolo.utils.launch import is_main_process

app = App(
    name="psyolo",
    help="Train and evaluate detectors of small objects in drone images.",
    help_format="plaintext",
    default_parameter=Parameter(
        negative=(), consume_multiple=1, allow_repeating=True, json_list=False, json_dict=False
    ),
    group_arguments=Group("Arguments", sort_key=0),
    group_parameters=Group("Options", sort_key=1),
    print_error=False,
    exit_on_error=False,
)
app.command(analysis_commands.run_reproduce, name="reproduce")
app.command(analysis_commands.run_compare, name="compare")
app.command(analysis_commands.run_figures, name="figures")
app.command(analysis_commands.run_bench, name="bench")
app.command(run_import, name="import")
app.command(run_prune, name="prune")


@app.command(name="check")
def run_check(
    path: Annotated[Path, options.DATASET],
    /,
    *,
    config: str = "ps-yolo-n",
    out: options.Directory = None,
    json: options.JsonFile = None,
    **overrides: options.CheckOverrides,
) -> None:
    """Validate a dataset and report its statistics.

    Args:
        config: The config that will be trained, which sets the image size and the anchor points.
        out: The directory for sample images and plots. By default, one in the user's cache directory.
    """
    writer = ReportWriter("check", json, path, out, config)
    report = psyolo.check(path, out, config=config, overrides=overrides)
    writer.write_report(formatting.format_check_report(report), report)


@app.command(name="train")
def run_train(
    model: str,
    /,
    *,
    data: Annotated[Path, options.DATASET],
    out: options.Directory = None,
    resume: bool = False,
    **overrides: options.ExperimentOverrides,
) -> None:
    """Train a config, or fine-tune weights, on a dataset.

    Args:
        model: A config: a name listed by `psyolo info`, FILE.py or FILE.py:NAME. To fine-tune: weights, a run
            directory or a pretrained model.
        out: The run directory. By default, a new one in runs/.
        resume: Resume the run in --out from its last checkpoint, if it has one.
    """
    metrics = psyolo.train(model, data, out, resume=resume, overrides=overrides)
    if is_main_process():
        print(formatting.format_metrics(metrics))


@app.command(name="eval")
def run_evaluate(
    weights: Annotated[str | None, options.WEIGHTS] = None,
    /,
    *,
    data: Annotated[Path, options.DATASET],
    detections: Path | None = None,
    split: options.Split = None,
    class_map: Annotated[options.Names, Parameter(metavar="OLD=NEW")] = (),
    json: options.JsonFile = None,
    save_coco: options.OutputFile = None,
    save_visdrone: options.Directory = None,
    **model_options: options.EvaluationOptions,
) -> None:
    """Score weights or saved detections on a dataset split.

    Args:
        detections: A COCO results file or a directory of result files, to score instead of WEIGHTS.
        class_map: Rename classes of the weights or the dataset. Equal names merge, and OLD= drops a class.
        save_coco: Write the detections to this COCO results file.
        save_visdrone: Write the detections to this directory as VisDrone result files.
    """
    outputs = {"save_coco": save_coco, "save_visdrone": save_visdrone}
    writer = ReportWriter("eval", json, data, weights, detections, *outputs.values())
    metrics = psyolo.evaluate(
        weights,
        data,
        detections=detections,
        split=split,
        class_map=_parse_class_map(class_map),
        **outputs,
        **model_options,
    )
    writer.write_report(formatting.format_metrics(metrics), metrics)


@app.command(name="predict")
def run_predict(
    weights: Annotated[str, options.WEIGHTS],
    sources: list[str],
    /,
    *,
    out: options.Directory = None,
    save: Annotated[tuple[str, ...], Parameter(show_default=" ".join)] = ("pictures",),
    frames: int | None = None,
    bands: list[int] | None = None,
    camera_height: float | None = None,
    track: bool = False,
    lines: Annotated[list[str] | None, Parameter(metavar="[NAME=]X1,Y1,X2,Y2")] = None,
    zones: Annotated[list[str] | None, Parameter(metavar="[NAME=]X1,Y1,...")] = None,
    follow_ground: bool = False,
    **model_options: options.PredictionOptions,
) -> None:
    """Detect objects in images, videos or a camera stream.

    Args:
        sources: Images, videos, directories or glob patterns; or one URL or camera index.
        out: The output directory. By default, a new one in runs/.
        save: Outputs beside detections.json: any of pictures, visdrone, coco, yolo and geojson, or json
            for none.
        frames: Stop after this many images or video frames.
        bands: The one or three TIFF bands to read, numbered from 1.
        camera_height: For --save geojson, the height of drone photos above the ground, in meters. By
            default, their height above the takeoff point.
        track: Track objects through each video and each directory of frames, and write mot/ and counts.json.
        lines: Count the tracks that cross these lines, by direction. Coordinates are pixels of the frame.
        zones: Count the tracks that enter these polygons.
        follow_ground: Move --lines and --zones with the ground, from their position in the first frame.
    """
    tune_allocator()
    is_camera = len(sources) == 1 and sources[0].isdecimal() and not Path(sources[0]).exists()
    source = int(sources[0]) if is_camera else sources
    if errors := psyolo.predict(
        weights,
        source,
        out,
        save=save,
        frames=frames,
        bands=bands,
        camera_height=camera_height,
        track=track,
        lines=lines,
        zones=zones,
        follow_ground=follow_ground,
        **model_options,
    ):
        raise UserError(f"{len(errors):,} of the files could not be read completely. The first: {errors[0]}")


@app.command(name="export")
def run_export(
    weights: Annotated[str, Parameter(help=f"Weights, a run directory or {options.PRETRAINED_HELP}.")],
    /,
    *,
    format: str | None = None,
    out: Path | None = None,
    int8: bool = False,
    data: Path | None = None,
    input_shape: tuple[int, int, int] | None = None,
    nms: bool = False,
    min_score: float | None = None,
    nms_iou: float | None = None,
    max_detections: int | None = None,
    config: options.ComponentsFile = None,
    json: options.JsonFile = None,
) -> None:
    """Export weights to ONNX, OpenVINO or TensorRT, in float or INT8.

    Args:
        format: onnx, openvino or tensorrt. By default, the one that the suffix of --out implies, or onnx.
        out: A .onnx, .xml or .engine file, or a directory. By default, beside the weights file, or in the
            working directory for a pretrained model.
        int8: Quantize to INT8, calibrating on the train split of --data.
        data: A dataset on whose val split the export is scored against PyTorch.
        input_shape: A fixed BATCH HEIGHT WIDTH, such as 1 736 1280. By default any shape, and for TensorRT
            one square image of the training size.
        nms: Put NMS into the graph, which then outputs a fixed number of detections.
        min_score: The confidence threshold of --nms. By default, that of the weights.
        nms_iou: The IoU threshold of --nms. By default, that of the weights.
        max_detections: The number of output rows per image of --nms. By default, 1000.
    """
    tune_allocator()
    writer = ReportWriter("export", json, data, weights, out, config)
    report = psyolo.export(
        weights,
        format,
        out,
        int8=int8,
        data=data,
        input_shape=input_shape,
        nms=nms,
        min_score=min_score,
        nms_iou=nms_iou,
        max_detections=max_detections,
        config=config,
    )
    writer.write_report(formatting.format_export_report(report), report)


@app.command(name="info")
def run_info(
    model: Annotated[str | None, Parameter(help=f"A config, weights or {options.PRETRAINED_HELP}.")] = None,
    /,
    *,
    config: options.ComponentsFile = None,
    json: options.JsonFile = None,
    **overrides: options.ExperimentOverrides,
) -> None:
    """List the configs, or show one model's size and settings."""
    writer = ReportWriter("info", json, model, config)
    if model is not None:
        from psyolo.api.info import describe_model

        report = describe_model(model, overrides, config)
        writer.write_report(formatting.format_model_report(report), report)
    elif overrides or config:
        raise UserError("These options need a MODEL argument: a config or weights.")
    else:
        experiments = {name: factory() for name, factory in CONFIGS.factories.items()}
        settings = {name: config_to_dict(experiment) for name, experiment in experiments.items()}
        writer.write_report(formatting.format_configs(experiments), settings)


@app.command(name="download")
def run_download(
    dataset: Literal["visdrone"],
    /,
    *,
    out: Annotated[Path, Parameter(metavar="DIR")] = Path("data/visdrone"),
    splits: Annotated[tuple[str, ...], Parameter(show_default=" ".join)] = ("train", "val", "test-dev"),
    mirror: Annotated[str | None, Parameter(metavar="URL")] = None,
) -> None:
    """Download and verify a dataset.

    Args:
        dataset: VisDrone2019-DET: 1.8 GB, for research use only.
        out: The directory to extract the splits into.
        splits: The splits to download.
        mirror: The URL of another directory that contains the archives.
    """
    from psyolo.api.download import download_dataset

    print("VisDrone2019 is the work of the AISKYEYE team at Tianjin University. Use it for research only.")
    download_dataset(out, splits=splits, mirror=mirror)


@app.command(name="demo")
def run_demo(*, out: options.Directory = None, **overrides: options.ExperimentOverrides) -> None:
    """Generate a synthetic dataset, train on it and draw the detections.

    Args:
        out: The run directory. By default, a new one in runs/.
    """
    from psyolo.api import demo

    print(formatting.format_metrics(demo.run_demo(out, overrides)))


def _parse_class_map(pairs: tuple[str, ...]) -> dict[str, str | None] | None:
    """Convert OLD=NEW arguments to a mapping, in which OLD= becomes None."""
    class_map: dict[str, str | None] = {}
    for pair in pairs:
        old_name, separator, new_name = pair.partition("=")
        if not old_name or not separator or old_name in class_map:
            raise UserError(f"Invalid `class_map` value '{pair}': expected OLD=NEW or OLD=, once per class.")
        class_map[old_name] = new_name or None
    return class_map or None
