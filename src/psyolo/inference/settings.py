"""Resolution of a predictor's settings against its model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from psyolo.backends.base import Backend
from psyolo.errors import UserError
from psyolo.inference.config import DEFAULT_MIN_SCORE, DEFAULT_NMS_IOU, NO_NMS_IOU, InferenceConfig
from psyolo.inference.embedded_nms import resolve_embedded_nms


def resolve_config(config: InferenceConfig, backend: Backend) -> InferenceConfig:
    """Replace the auto thresholds with the model's. Raise a UserError for a setting without effect on it."""
    config, metadata = resolve_embedded_nms(config, backend.embedded_nms), backend.metadata
    if backend.input_shape and isinstance(config.image_size, int):
        _, height, width = backend.input_shape
        if config.image_size > max(width, height):
            raise UserError(
                f"`image_size` ({config.image_size}) exceeds the export's fixed input of {width}x{height}."
            )
    if config.min_score == "auto":
        config = replace(config, min_score=metadata.min_score or DEFAULT_MIN_SCORE)
    if not backend.requires_nms:
        if config.nms_iou not in ("auto", InferenceConfig().nms_iou, NO_NMS_IOU):
            raise UserError(f"`nms_iou` ({config.nms_iou}) has no effect because the model is NMS-free.")
        return replace(config, nms_iou=NO_NMS_IOU)
    return (
        replace(config, nms_iou=metadata.nms_iou or DEFAULT_NMS_IOU) if config.nms_iou == "auto" else config
    )


def resolve_class_labels(classes: str | Iterable[str] | None, class_names: Sequence[str]) -> list[int] | None:
    """Return the labels of `classes`, matched case-insensitively, or None if that is None."""
    if classes is None:
        return None
    names = list(classes) if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]
    known_names, choices = [name.casefold() for name in class_names], ", ".join(class_names)
    if not names:
        raise UserError(f"`classes` is empty. Omit it, or choose from: {choices}.")
    for name in names:
        if not isinstance(name, str) or name.casefold() not in known_names:
            raise UserError(f"`classes` has the unknown class name {name!r}. The model detects: {choices}.")
    selected_names = {name.casefold() for name in names}
    return [label for label, name in enumerate(known_names) if name in selected_names]
