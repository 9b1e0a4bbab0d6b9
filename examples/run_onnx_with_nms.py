"""Run an export made with --nms and --input-shape 1 H W: python run_onnx_with_nms.py model.onnx image.jpg"""

import json
import os
import sys

import cv2
import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime


def detect_objects(session: onnxruntime.InferenceSession, image: np.ndarray) -> list[np.ndarray]:
    """Return the pixel xyxy boxes, scores and labels of the objects in an RGB uint8 `image`."""
    # Fit the image into the input, and center it in padding. Sizes are (width, height).
    original_size, input_size = np.array(image.shape[1::-1]), np.array(session.get_inputs()[0].shape[:1:-1])
    size = np.maximum(original_size * (input_size / original_size).min(), 1).round().astype(int)
    padding = input_size - size
    left, top = offset = padding // 2
    pad_widths = [(top, padding[1] - top), (left, padding[0] - left), (0, 0)]
    padded_image = np.pad(cv2.resize(image, size), pad_widths, constant_values=114)

    images = padded_image.transpose(2, 0, 1)[None] / np.float32(255)
    [boxes], [scores], [labels], [count] = session.run(None, {"images": images})
    corners = ((boxes.reshape(-1, 2, 2) - offset) * original_size / size).clip(0, original_size)
    return [corners.reshape(-1, 4)[:count], scores[:count], labels[:count]]


if __name__ == "__main__":
    model_path, image_path = sys.argv[1:]
    if (rgb_image := cv2.imread(image_path, cv2.IMREAD_COLOR_RGB)) is None:
        sys.exit(f"Cannot read {image_path}.")
    session = onnxruntime.InferenceSession(model_path)
    class_names = json.loads(session.get_modelmeta().custom_metadata_map["psyolo"])["class_names"]
    for box, score, label in zip(*detect_objects(session, rgb_image), strict=True):
        print(f"{class_names[label]} {score:.2f}", *map(round, box))
