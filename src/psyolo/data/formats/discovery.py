"""Detection of a dataset's format from its directory structure."""

from pathlib import Path

from psyolo.data.formats.base import DatasetReader, list_child_paths
from psyolo.data.formats.coco import CocoReader
from psyolo.data.formats.cvat import CvatReader
from psyolo.data.formats.darknet import DarknetReader
from psyolo.data.formats.dota import DotaReader
from psyolo.data.formats.fiftyone import FiftyOneReader
from psyolo.data.formats.label_studio import LabelStudioReader
from psyolo.data.formats.labelme import LabelMeReader
from psyolo.data.formats.visdrone import DIRECTORY_PREFIX, VisDroneReader
from psyolo.data.formats.voc import VocReader
from psyolo.data.formats.yolo import DESCRIPTION_SUFFIXES, YoloReader
from psyolo.data.split import Split
from psyolo.errors import UserError

_FILE_READERS = (CvatReader, LabelStudioReader, FiftyOneReader)
# Tried in order, after VisDrone's own layout. The first that finds named splits is preferred.
READERS: tuple[type[DatasetReader], ...] = (
    YoloReader,
    VocReader,
    CocoReader,
    *_FILE_READERS,
    LabelMeReader,
    DotaReader,
    DarknetReader,
)
_MAX_SEARCHED_DIRECTORIES = 20


def open_dataset(path: str | Path) -> DatasetReader:
    """Return the reader for `path`: a dataset's directory, its parent, a data.yaml or an annotation file."""
    path = Path(path).expanduser()
    if path.is_file():
        path = path.parent.resolve() / path.name
        if path.suffix.lower() in DESCRIPTION_SUFFIXES:
            return YoloReader.from_file(path)
        default_reader = CocoReader if path.suffix.lower() == ".json" else None
        reader = next((reader for reader in _FILE_READERS if reader.is_annotation_file(path)), default_reader)
        if reader is None or LabelMeReader.is_label_file(path):
            raise UserError(
                f"{path} is neither a data.yaml nor the annotation file of a whole split. "
                "Pass the dataset's directory."
            )
        return reader.from_file(path)
    if not path.is_dir():
        raise UserError(f"The dataset {path} does not exist. `psyolo download visdrone` downloads VisDrone.")
    if (root_dataset := _discover_dataset(path := path.resolve())) and _has_splits(root_dataset):
        return root_dataset
    directories = list(filter(Path.is_dir, list_child_paths(path).values()))[:_MAX_SEARCHED_DIRECTORIES]
    datasets = {child.name: dataset for child in directories if (dataset := _discover_dataset(child))}
    if {"normal_json", "normal_xml"} <= datasets.keys():  # HIT-UAV has the same labels in two formats
        return datasets["normal_json"]
    datasets_with_splits = {name: dataset for name, dataset in datasets.items() if _has_splits(dataset)}
    datasets = datasets_with_splits or ({path.name: root_dataset} if root_dataset else datasets)
    if len(datasets) > 1:
        raise UserError(f"{path} contains several datasets: {', '.join(datasets)}. Pass one of them.")
    if not datasets:
        raise UserError(
            f"{path} contains no dataset. Expected {DIRECTORY_PREFIX}train and -val directories, "
            "YOLO labels with a data.yaml or a classes.txt, or labels in the format of COCO, Pascal VOC, "
            "CVAT, Label Studio, FiftyOne, LabelMe or DOTA."
        )
    return next(iter(datasets.values()))


def read_split(path: str | Path, name: str, *, require_images: bool = True) -> Split:
    """Read the split `name` of the dataset at `path`. See `open_dataset` and `DatasetReader`."""
    return open_dataset(path).read_split(name, require_images=require_images)


def _discover_dataset(root: Path) -> DatasetReader | None:
    # A copy of VisDrone that was converted to another format often keeps the directory names.
    if (visdrone := VisDroneReader.discover(root)) and visdrone.has_annotations():
        return visdrone
    first_dataset: DatasetReader | None = None
    for dataset in filter(None, (reader.discover(root) for reader in READERS)):
        # Darknet's reader checks only for a class list, which the other formats can have too.
        if _has_splits(dataset) and not (first_dataset and isinstance(dataset, DarknetReader)):
            return dataset
        first_dataset = first_dataset or dataset
    return first_dataset or visdrone


def _has_splits(dataset: DatasetReader) -> bool:
    return dataset.split_sources.keys() != {"default"}
