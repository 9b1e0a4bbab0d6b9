"""Variants of a paper config. Copy this file and run one: psyolo train ablation.py:ps-yolo-s-ciou ..."""

import psyolo


@psyolo.register_config("ps-yolo-s-ciou")
def build_ciou_config() -> psyolo.Experiment:
    return psyolo.override(psyolo.get_config("ps-yolo-s"), {"loss.nwd": False})


@psyolo.register_config("ps-yolo-s-prose")
def build_prose_config() -> psyolo.Experiment:
    """Use the neck and head as the paper's text describes them, rather than as its tables imply."""
    overrides = {"model.neck": "bifpn-prose", "model.head": "gscd-prose"}
    return psyolo.override(psyolo.get_config("ps-yolo-s"), overrides)
