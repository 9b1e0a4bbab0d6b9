"""Initializes the outputs of new classes from the old outputs that detect their boxes."""

import logging
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from psyolo.checkpoint.weights import Weights
from psyolo.data.image_cache import ImageCache
from psyolo.errors import UserError
from psyolo.inference.preprocessing import letterbox_images, plan_padding
from psyolo.models.architectures.base import DetectionModel
from psyolo.models.architectures.dense import normalize_images
from psyolo.models.heads import ClassLayer
from psyolo.models.heads.levels import shift_head_level
from psyolo.ops.boxes_numpy import compute_iou

log = logging.getLogger(__name__)

_IMAGE_COUNT, _MIN_IMAGES_PER_CLASS = 32, 2
_ANCHOR_COUNT = 500  # per image, those with the highest scores
_MIN_SCORE, _MIN_IOU = 0.01, 0.5
_MIN_MATCHED_FRACTION = 0.02  # of a new class's matched score, for an old class to contribute to it
_RIDGE = 0.01

ClassOutputs = dict[int, dict[str, Tensor]]  # label -> layer name -> [in_channels + 1], weights and bias


@torch.no_grad()
def fit_class_outputs(weights: Weights, images: ImageCache, device: torch.device) -> ClassOutputs:
    """Return the output of each class of `images` that `weights` lack by name, but detect under other names.

    A class that merges several old ones needs the sum of their probabilities, which no mean of their rows
    gives. So each `ClassLayer` row is fitted to that sum by least squares, on the layer's inputs.
    """
    split, old_names = images.split, weights.metadata.class_names
    known_names = {name.casefold() for name in old_names}
    labels = [label for label, name in enumerate(split.class_names) if name.casefold() not in known_names]
    if not len(indices := _select_images(images, labels)):
        return {}
    try:
        model = weights.build_model().to(device).eval()
    except UserError as error:  # a config may load the backbone of weights whose custom head it lacks
        log.info(f"New classes start untrained, because the initial weights' model cannot be built: {error}")
        return {}
    layers = {name: module for name, module in model.named_modules() if isinstance(module, ClassLayer)}
    features: dict[nn.Module, list[Tensor]] = defaultdict(list)
    for layer in layers.values():
        layer.register_forward_hook(
            lambda layer, x, logits: features[layer].append(_sample_rows(x[0], logits))
        )
    scores = np.stack([_match_scores(model, images, index, device) for index in indices]).sum(0)

    outputs: ClassOutputs = {}
    for label in labels:
        matched_scores = scores[label] * (scores[label] >= _MIN_MATCHED_FRACTION * scores[label].sum())
        if not matched_scores.any():
            log.info(
                f"Class {split.class_names[label]} matches no output of the weights, and starts untrained"
            )
            continue
        precisions = matched_scores / scores.sum(0).clip(min=1e-12)
        coefficients, prior = precisions / precisions.max(), matched_scores / matched_scores.sum()
        outputs[label] = {
            name: _fit_row(layer, torch.cat(features[layer]), torch.tensor(coefficients), torch.tensor(prior))
            for name, layer in layers.items()
            if layer in features  # an auxiliary layer may run only in training mode
        }
        sources = (f"{old_names[i]} {prior[i]:.0%}" for i in np.argsort(-prior) if prior[i])
        log.info(f"Class {split.class_names[label]} starts from {', '.join(sources)}")
    return outputs


@torch.no_grad()
def load_class_outputs(outputs: ClassOutputs, model: DetectionModel, level_offset: int = 0) -> None:
    """Copy the result of `fit_class_outputs` into the class layers of `model` that have the same width.

    `level_offset` is 1 if `model` adds a level at stride 4 to the initial weights, and -1 if it removes one.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, ClassLayer)}
    for label, rows in outputs.items():
        for name, row in rows.items():
            layer = layers.get(shift_head_level(name, model, level_offset))
            if layer and layer.in_channels == len(row) - 1:
                layer.weight[label, :, 0, 0], layer.bias[label] = row[:-1], row[-1]  # type: ignore[index]


def _select_images(images: ImageCache, labels: Sequence[int]) -> list[int]:
    """Return the indices of about `_IMAGE_COUNT` evenly spaced images, with some for each of `labels`."""
    split, indices = images.split, set()
    for label in labels:
        candidates = np.unique(split.compute_image_indices()[(split.labels == label) & ~split.is_crowd])
        count = min(max(_IMAGE_COUNT // len(labels), _MIN_IMAGES_PER_CLASS), len(candidates))
        indices.update(candidates[np.linspace(0, len(candidates) - 1, count).astype(int)].tolist())
    return sorted(indices)


def _match_scores(model: DetectionModel, images: ImageCache, index: int, device: torch.device) -> np.ndarray:
    """Return the summed squared scores [new classes + 1, old classes] of an image; background is last."""
    annotations, image, num_classes = images.split[index], images[index], len(images.split.class_names)
    inputs = normalize_images(torch.as_tensor(letterbox_images([image]), device=device))
    boxes, scores = model.decode_predictions(model(inputs))
    top_indices = scores[0].amax(1).argsort(descending=True)[:_ANCHOR_COUNT]
    top_boxes, top_scores = boxes[0, top_indices].cpu().numpy(), scores[0, top_indices].cpu().numpy()
    top, left = (extent.start for extent in plan_padding(image).region)
    scale = max(image.shape[:2]) / max(annotations.width, annotations.height)
    ious = compute_iou(top_boxes[:, None], annotations.boxes * scale + [left, top] * 2, annotations.crowd)
    labels = np.where(ious.max(1) >= _MIN_IOU, annotations.labels[ious.argmax(1)], num_classes)
    sums = np.zeros((num_classes + 1, top_scores.shape[1]))
    np.add.at(sums, labels, np.where(top_scores >= _MIN_SCORE, top_scores**2, 0))
    return sums


def _sample_rows(features: Tensor, logits: Tensor) -> Tensor:
    """Return the features [rows, channels] of the highest-scoring anchors, and of every nth other."""
    order = logits[0].amax(0).flatten().argsort(descending=True)
    indices = torch.cat([order[:_ANCHOR_COUNT], order[_ANCHOR_COUNT :: max(len(order) // _ANCHOR_COUNT, 1)]])
    return features[0].flatten(1).T[indices].cpu()


def _fit_row(layer: ClassLayer, features: Tensor, coefficients: Tensor, prior: Tensor) -> Tensor:
    """Return the row whose probability approximates the old probabilities times `coefficients` [old classes].

    The ridge term pulls it to the mean of the old rows, weighted by `prior` [old classes].
    """
    old_rows = torch.column_stack([layer.weight.flatten(1), layer.bias]).cpu().double()  # type: ignore[list-item]
    inputs = nn.functional.pad(features.double(), (0, 1), value=1)
    probabilities = (inputs @ old_rows.T).sigmoid() @ coefficients
    initial_row = prior @ old_rows
    residuals = probabilities.logit(1e-12).clamp(max=4) - inputs @ initial_row
    weighted_inputs = inputs.T * probabilities.clamp(1e-4, 0.25)  # errors in the background matter little
    gram = weighted_inputs @ inputs
    gram += _RIDGE * gram.diagonal().mean() * torch.eye(len(gram))
    return (initial_row + torch.linalg.solve(gram, weighted_inputs @ residuals)).float()
