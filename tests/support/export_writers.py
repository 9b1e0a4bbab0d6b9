"""Writers of the labeling tools' formats for the images of one split. They are independent of psyolo."""

import json

from tests.support.dataset_writers import (
    CLASSES,
    format_voc_file,
    make_coco_content,
    write_file,
    write_yolo_split,
)


def _save_images(images, directory):
    for image in images:
        image.save(directory)


def write_cvat_export(root, images):
    _save_images(images, root / "images")
    labels = "".join(f"<label><name>{name}</name></label>" for name in CLASSES)
    lines = ["<annotations>", f"<meta><job><labels>{labels}</labels></job></meta>"]
    for image in images:
        lines.append(f'<image name="{image.name}" width="{image.width}" height="{image.height}">')
        for name, x, y, w, h, _ in image.objects:
            lines.append(f'<box label="{name}" xtl="{x}" ytl="{y}" xbr="{x + w}" ybr="{y + h}"></box>')
        lines.append("</image>")
    return write_file(root / "annotations.xml", "\n".join([*lines, "</annotations>"]))


def write_label_studio_export(root, images, is_minimal=False):
    _save_images(images, root / "images")
    tasks = []
    for image in images:
        size = {"original_width": image.width, "original_height": image.height}
        values = [
            {"x": 100 * x / image.width, "y": 100 * y / image.height, "rectanglelabels": [name]}
            | {"width": 100 * w / image.width, "height": 100 * h / image.height, "rotation": 0}
            for name, x, y, w, h, _ in image.objects
        ]
        data = {"image": f"/data/upload/7/8a3b2c1d-{image.name}"}
        annotation = {"result": [size | {"value": value} for value in values], "was_cancelled": False}
        minimal_task = data | {"label": [value | size for value in values], "annotation_id": 1}
        tasks.append(minimal_task if is_minimal else {"annotations": [annotation], "data": data})
    return write_file(root / "project-7.json", json.dumps(tasks, indent=1))


def write_label_studio_min_export(root, images):
    return write_label_studio_export(root, images, is_minimal=True)


def write_label_studio_coco_export(root, images):
    _save_images(images, root / "images")
    content = make_coco_content(images)
    for entry in content["images"]:
        entry["file_name"] = f"..\\..\\media\\upload\\7\\{entry['file_name']}"
    return write_file(root / "result.json", json.dumps(content, indent=1))


def write_label_studio_yolo_export(root, images):
    write_yolo_split(images, root / "images", root / "labels")
    write_file(root / "notes.json", json.dumps({"categories": [{"id": 0, "name": CLASSES[0]}]}))
    write_file(root / "classes.txt", "\n".join(CLASSES))
    return root / "labels" / f"{images[0].stem}.txt"


def write_darknet_export(root, images):
    write_yolo_split(images, root, root)
    return write_file(root / "obj.names", "\n".join(CLASSES) + "\n")


def _list_fiftyone_detections(image, encode_label):
    return [
        {
            "label": encode_label(name),
            "bounding_box": [x / image.width, y / image.height, w / image.width, h / image.height],
        }
        for name, x, y, w, h, _ in image.objects
    ]


def write_fiftyone_export(root, images):
    _save_images(images, root / "data")
    labels = {image.stem: _list_fiftyone_detections(image, CLASSES.index) or None for image in images}
    return write_file(root / "labels.json", json.dumps({"classes": CLASSES, "labels": labels}, indent=1))


def write_fiftyone_samples_export(root, images):
    _save_images(images, root / "data")
    samples = [
        {"filepath": f"data/{image.name}", "objects": {"detections": _list_fiftyone_detections(image, str)}}
        for image in images
    ]
    write_file(root / "metadata.json", '{"name": "flights"}')
    return write_file(root / "samples.json", json.dumps({"samples": samples}, indent=1))


def write_fiftyone_voc_export(root, images):
    _save_images(images, root / "data")
    for image in images:
        write_file(root / "labels" / f"{image.stem}.xml", format_voc_file(image))
    return root / "labels" / f"{images[0].stem}.xml"


def write_labelme_export(root, images):
    _save_images(images, root)
    for image in images:
        shapes = [
            {"label": name, "points": [[x + w, y], [x, y + h]], "shape_type": "rectangle"}
            for name, x, y, w, h, _ in image.objects
        ]
        content = {"shapes": shapes, "imageWidth": image.width, "imageHeight": image.height}
        write_file(root / f"{image.stem}.json", json.dumps(content, indent=1))
    return root / f"{images[0].stem}.json"


def write_dota_export(root, images):
    _save_images(images, root / "images")
    for image in images:
        rows = (
            f"{x + 1} {y} {x + w} {y + 1} {x + w - 1} {y + h} {x} {y + h - 1} {name} 0\n"
            for name, x, y, w, h, _ in image.objects
        )
        write_file(root / "labelTxt" / f"{image.stem}.txt", "imagesource:drone\ngsd:0.1\n" + "".join(rows))
    return root / "labelTxt" / f"{images[0].stem}.txt"


# Each writer returns the path of one of its label files.
EXPORTS = {
    "cvat": (write_cvat_export, "CVAT"),
    "label-studio": (write_label_studio_export, "Label Studio"),
    "label-studio-min": (write_label_studio_min_export, "Label Studio"),
    "label-studio-coco": (write_label_studio_coco_export, "COCO"),
    "label-studio-yolo": (write_label_studio_yolo_export, "YOLO"),
    "darknet": (write_darknet_export, "YOLO"),
    "fiftyone": (write_fiftyone_export, "FiftyOne"),
    "fiftyone-samples": (write_fiftyone_samples_export, "FiftyOne"),
    "fiftyone-voc": (write_fiftyone_voc_export, "VOC"),
    "labelme": (write_labelme_export, "LabelMe"),
    "dota": (write_dota_export, "DOTA"),
}
