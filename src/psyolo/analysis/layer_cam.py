"""LayerCAM heat maps (Jiang et al., 2021) of any DetectionModel, at the feature maps that its head reads."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from psyolo.inference.preprocessing import letterbox_images, plan_padding
from psyolo.models.architectures.base import DetectionModel
from psyolo.models.architectures.dense import normalize_images

_LOGIT_EPSILON = 1e-6


def compute_layer_cam(model: DetectionModel, image: np.ndarray, min_score: float) -> np.ndarray:
    """Return the heat map [height, width], from 0 to 1, of a resized RGB uint8 `image` [height, width, 3].

    It explains the sum of the logits of all predictions whose best class scores over `min_score`, or of the
    best prediction if there is none. `model` must be in eval mode, on the CPU.
    """
    features: list[Tensor] = []

    def track_features(module: nn.Module, inputs: object, outputs: Sequence[Tensor]) -> list[Tensor]:
        features.extend(output.detach().requires_grad_() for output in outputs)
        return [feature.clone() for feature in features]  # the head may modify its inputs in place

    images = normalize_images(torch.as_tensor(letterbox_images([image])))
    with torch.enable_grad(), model.neck.register_forward_hook(track_features):
        scores = model.decode_predictions(model(images)).scores[0].amax(1)
        is_explained = scores > min_score
        is_explained[scores.argmax()] = True
        target = scores[is_explained].logit(_LOGIT_EPSILON).sum()
        gradients = torch.autograd.grad(target, features, materialize_grads=True)

    heat_map = torch.zeros(images.shape[2:])
    for feature, gradient in zip(features, gradients, strict=True):
        level_map = (gradient.relu() * feature.detach()).sum(1, keepdim=True).relu()
        heat_map = heat_map.maximum(F.interpolate(level_map, heat_map.shape, mode="bilinear")[0, 0])
    # The levels share one scale. Scaling each to 1 would amplify those that a DETR barely attends to.
    heat_map /= heat_map.max().clamp(min=torch.finfo(heat_map.dtype).tiny)
    return heat_map[plan_padding(image).region].numpy()
