"""Stub backends, untrained weights and videos for the inference tests."""

import av
import numpy as np
import torch

import psyolo
from psyolo.analysis.benchmark import calibrate_batch_norm
from psyolo.checkpoint.weights import ModelMetadata, Weights
from psyolo.data.formats.visdrone import CLASS_NAMES
from psyolo.inference.config import InferenceConfig
from psyolo.inference.predictor import Predictor
from psyolo.models.build import build_model
from psyolo.structures import Predictions

SMALLEST_MODEL = psyolo.get_config("ps-yolo-plus-n").model


def make_metadata(**fields):
    return ModelMetadata(**{"model": SMALLEST_MODEL, "class_names": CLASS_NAMES, "image_size": 96} | fields)


def save_random_weights(path, **fields):
    """Write seeded, untrained weights with these metadata `fields`, and return `path`."""
    metadata = make_metadata(**fields)
    torch.manual_seed(0)
    model = calibrate_batch_norm(build_model(metadata.model, len(metadata.class_names)))
    Weights(model.state_dict(), metadata).save(path)
    return path


class StubBackend:
    """Predicts `predict_image(image) -> (boxes [N, 4], scores [N, C])` for each padded image."""

    name, device, precision = "stub", torch.device("cpu"), "float32"
    input_shape = embedded_nms = None

    def __init__(self, predict_image, metadata, requires_nms=True):
        self.predict_image, self.metadata, self.requires_nms = predict_image, metadata, requires_nms

    def __call__(self, images):
        boxes, scores = zip(*map(self.predict_image, np.asarray(images)), strict=True)
        return Predictions(torch.tensor(np.array(boxes)).float(), torch.tensor(np.array(scores)).float())


def make_stub_predictor(predict_image, class_names, image_size, **options):
    metadata = make_metadata(class_names=class_names, image_size=image_size)
    return Predictor(StubBackend(predict_image, metadata), InferenceConfig(**options))


def write_video(path, frame_count, size=(161, 97)):
    """Write a lossless video at 12 fps, whose frame i has the RGB color (200, 10 * i % 250, 30)."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 12, width=size[0], height=size[1], pix_fmt="bgr0")
        for index in range(frame_count):
            image = np.full((size[1], size[0], 3), (200, 10 * index % 250, 30), np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path
