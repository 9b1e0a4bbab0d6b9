"""The inference settings that an export with NMS inside can honor."""

from dataclasses import replace

from psyolo.backends.exported import EmbeddedNms
from psyolo.errors import UserError
from psyolo.inference.config import NO_NMS_IOU, InferenceConfig


def resolve_embedded_nms(config: InferenceConfig, nms: EmbeddedNms | None) -> InferenceConfig:
    """Return `config` for the outputs of `nms`, if any. Raise a UserError for settings that it overrides.

    A higher `min_score` and a lower `max_detections` are exact, since a box never suppresses a better one.
    """
    if nms is None:
        return config
    min_score = nms.min_score if config.min_score == "auto" else config.min_score
    conflicts = []
    if min_score < nms.min_score:
        conflicts.append(f"`min_score` of at least {nms.min_score} (not {min_score:g})")
    if nms.nms_iou is not None and config.nms_iou not in ("auto", nms.nms_iou):
        conflicts.append(f"`nms_iou` {nms.nms_iou} (not {config.nms_iou})")
    if config.multi_label:
        conflicts.append("`multi_label` false")
    if (config.max_detections or 0) > nms.max_detections:
        conflicts.append(f"`max_detections` of at most {nms.max_detections} (not {config.max_detections})")
    if conflicts:
        raise UserError(
            f"This export has NMS inside, which requires {', '.join(conflicts)}. For other settings, such as "
            "those of a standard AP, use an export without NMS."
        )
    return replace(config, min_score=min_score, nms_iou=config.nms_iou if nms.nms_iou is None else NO_NMS_IOU)
