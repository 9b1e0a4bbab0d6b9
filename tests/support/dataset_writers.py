"""A small dataset, and a writer for each supported layout. The writers are independent of psyolo."""

import io
import json
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from PIL import Image

CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
# Category ids by class name.
ONE_BASED_IDS = dict(zip(CLASSES, range(1, 11), strict=True))
ZERO_BASED_IDS = dict(zip(CLASSES, range(10), strict=True))
SPARSE_IDS = dict(zip(CLASSES, (1, 3, 90, 91, 95, 100, 101, 200, 300, 1000), strict=True))
ALPHABETICAL_IDS = {name: category_id for category_id, name in enumerate(sorted(CLASSES), 1)}


@dataclass(frozen=True)
class AnnotatedImage:
    stem: str
    width: int
    height: int
    objects: list  # (class name, left, top, width, height, is_crowd)

    @property
    def name(self):
        return f"{self.stem}.jpg"

    def save(self, directory):
        write_file(directory / self.name, _generate_jpeg(self.stem, self.width, self.height))


@cache
def _generate_jpeg(stem, width, height):
    rng, buffer = np.random.default_rng(list(stem.encode())), io.BytesIO()
    image = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8))
    image.resize((width, height)).save(buffer, "JPEG")
    return buffer.getvalue()


def _make_images(split):
    """Return two images with one object of each class, and one without objects."""
    rng, images = np.random.default_rng(len(split)), []
    for index, size in enumerate([(200, 150), (131, 177), (160, 120)]):
        boxes = np.hstack([rng.integers(0, 80, (10, 2)), rng.integers(5, 50, (10, 2))]).tolist()
        objects = [(name, *box, False) for name, box in zip(CLASSES, boxes, strict=True)]
        images.append(AnnotatedImage(f"{split}_{index}", *size, objects if index < 2 else []))
    return images


SPLITS = {"train": _make_images("train"), "val": _make_images("val")}


def make_splits_with_object(*annotation):
    """Return SPLITS with one more object in the first val image."""
    first, *others = SPLITS["val"]
    return SPLITS | {"val": [replace(first, objects=[*first.objects, annotation]), *others]}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def replace_in_file(path, old, new):
    assert old in path.read_text()
    return write_file(path, path.read_text().replace(old, new, 1))


def write_visdrone_dataset(root, splits=SPLITS):
    for split, images in splits.items():
        directory = root / f"VisDrone2019-DET-{split}"
        for image in images:
            image.save(directory / "images")
            rows = (
                f"{x},{y},{w},{h},{int(not is_crowd and name in CLASSES)},{ONE_BASED_IDS.get(name, 0)},0,0\n"
                for name, x, y, w, h, is_crowd in image.objects
            )
            write_file(directory / "annotations" / f"{image.stem}.txt", "".join(rows))
    return root


def write_yolo_split(images, image_directory, label_directory, names=CLASSES, polygons=False):
    for image in images:
        image.save(image_directory)
        rows = []
        for index, (name, x, y, w, h, _) in enumerate(image.objects):
            points = [(x + w / 2, y + h / 2), (w, h)]
            if polygons:
                points = [(x, y), (x + w, y), (x + w, y + h), (x, y + h)][: 3 + index % 2]
            values = (np.array(points) / (image.width, image.height)).ravel()
            rows.append(f"{names.index(name)} {' '.join(f'{value:.6f}' for value in values)}\n")
        write_file(label_directory / f"{image.stem}.txt", "".join(rows))


def write_yolo_dataset(root, splits=SPLITS, names=CLASSES, polygons=False):
    for split, images in splits.items():
        write_yolo_split(images, root / "images" / split, root / "labels" / split, names, polygons)
    write_file(root / "data.yaml", f"train: images/train\nval: images/val\nnames: {json.dumps(names)}\n")
    return root


def write_yolo_list_dataset(root, splits=SPLITS):
    """Use list files, `names` as a mapping, and a `path` that does not exist. Return the YAML file."""
    for split, images in splits.items():
        write_yolo_split(images, root / "images", root / "labels")
        write_file(root / f"{split}.txt", "".join(f"./images/{image.name}\n" for image in reversed(images)))
    names = "".join(f"  {label}: {name}\n" for name, label in reversed(ZERO_BASED_IDS.items()))
    description = f"path: ../missing\ntrain: train.txt\nval: val.txt\ntest:\nnames:\n{names}"
    return write_file(root / "drones.yml", description)


def write_roboflow_yolo_dataset(root, splits=SPLITS):
    for split, images in splits.items():
        directory = root / split.replace("val", "valid")
        write_yolo_split(images, directory / "images", directory / "labels")
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images\n"
    write_file(root / "data.yaml", f"{paths}\nnc: 10\nnames: {list(CLASSES)}\n\nroboflow:\n  version: 1\n")
    return root


def write_darknet_dataset(root, splits=SPLITS):
    """Use the layout of CVAT's export."""
    for split, images in splits.items():
        directory = root / f"obj_{split}_data"
        write_yolo_split(images, directory, directory)
        write_file(
            root / f"{split}.txt", "".join(f"data/{directory.name}/{image.name}\n" for image in images)
        )
    write_file(root / "obj.names", "\n".join(CLASSES))
    description = "classes = 10\ntrain = data/train.txt\nvalid = data/val.txt\nnames = data/obj.names"
    write_file(root / "obj.data", description)
    return root


def make_coco_content(images, ids=ONE_BASED_IDS, **extra_fields):
    """List the images in reverse order, with id 7 × index, so that neither equals the reader's order."""
    image_entries = [
        {"id": 7 * index, "file_name": image.name, "width": image.width, "height": image.height}
        for index, image in enumerate(images)
    ]
    annotations = [
        {"image_id": 7 * index, "category_id": ids[name], "bbox": box, "area": box[2] * box[3]}
        | {"iscrowd": int(is_crowd), **extra_fields}
        for index, image in enumerate(images)
        for name, *box, is_crowd in image.objects
    ]
    return {
        "info": {},
        "images": image_entries[::-1],
        "annotations": [{"id": index, **annotation} for index, annotation in enumerate(annotations, 1)],
        "categories": [{"id": category_id, "name": name} for name, category_id in ids.items()],
    }


def write_coco_dataset(root, splits=SPLITS, ids=ONE_BASED_IDS):
    for split, images in splits.items():
        for image in images:
            image.save(root / f"{split}2017")
        content = make_coco_content(images, ids)
        write_file(root / "annotations" / f"instances_{split}2017.json", json.dumps(content))
        write_file(root / "annotations" / f"captions_{split}2017.json", "{}")
    return root


def write_roboflow_coco_dataset(root, splits=SPLITS):
    for split, images in splits.items():
        directory, content = root / split.replace("val", "valid"), make_coco_content(images, segmentation=[])
        for image in images:
            image.save(directory)
        content["categories"] = [
            {"id": 0, "name": "traffic", "supercategory": "none"},
            *(category | {"supercategory": "traffic"} for category in content["categories"]),
        ]
        write_file(directory / "_annotations.coco.json", json.dumps(content, indent=4))
    return root


def write_cvat_coco_dataset(root, splits=SPLITS):
    for split, images in splits.items():
        subset = {"train": "Train", "val": "Validation"}[split]
        for image in images:
            image.save(root / "images" / subset)
        content = make_coco_content(images, attributes={"occluded": False, "rotation": 0.0})
        write_file(root / "annotations" / f"instances_{subset}.json", json.dumps(content))
    return root


def format_voc_file(image, database="Unknown"):
    """Write one object per line, starting at line 4."""
    objects = "".join(
        f"<object><name>{name}</name><difficult>{int(is_crowd)}</difficult><bndbox><xmin>{x}</xmin>"
        f"<ymin>{y}</ymin><xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>\n"
        for name, x, y, w, h, is_crowd in image.objects
    )
    return (
        f"<annotation>\n<filename>{image.name}</filename><source><database>{database}</database></source>\n"
        f"<size><width>{image.width}</width><height>{image.height}</height></size>\n{objects}</annotation>"
    )


def write_voc_dataset(root, splits=SPLITS, database="Unknown"):
    for split, images in splits.items():
        for image in images:
            image.save(root / "JPEGImages")
            write_file(root / "Annotations" / f"{image.stem}.xml", format_voc_file(image, database))
        write_file(root / f"ImageSets/Main/{split}.txt", "".join(f"{image.stem}\n" for image in images))
    return root


def write_roboflow_voc_dataset(root, splits=SPLITS):
    """Use one directory per split, and add a classes.txt."""
    for split, images in splits.items():
        for image in images:
            image.save(directory := root / split.replace("val", "valid"))
            write_file(directory / f"{image.stem}.xml", format_voc_file(image))
    write_file(root / "classes.txt", "\n".join(CLASSES))
    return root


# Layout name -> (writer, the category ids of detection files).
LAYOUTS = {
    "visdrone": (write_visdrone_dataset, ONE_BASED_IDS),
    "yolo": (write_yolo_dataset, ONE_BASED_IDS),
    "yolo-polygons": (partial(write_yolo_dataset, polygons=True), ONE_BASED_IDS),
    "yolo-lists": (write_yolo_list_dataset, ONE_BASED_IDS),
    "yolo-roboflow": (write_roboflow_yolo_dataset, ONE_BASED_IDS),
    "darknet": (write_darknet_dataset, ONE_BASED_IDS),
    "coco": (write_coco_dataset, ONE_BASED_IDS),
    "coco-zero-based": (partial(write_coco_dataset, ids=ZERO_BASED_IDS), ZERO_BASED_IDS),
    "coco-sparse": (partial(write_coco_dataset, ids=SPARSE_IDS), SPARSE_IDS),
    "coco-roboflow": (write_roboflow_coco_dataset, ONE_BASED_IDS),
    "coco-cvat": (write_cvat_coco_dataset, ONE_BASED_IDS),
    "voc": (write_voc_dataset, ALPHABETICAL_IDS),
    "voc-roboflow": (write_roboflow_voc_dataset, ONE_BASED_IDS),
}


def write_dataset(layout, root, splits=SPLITS):
    """Write `splits` in one of LAYOUTS, and return the path to pass as `data`."""
    return LAYOUTS[layout][0](root, splits)
