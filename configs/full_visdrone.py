"""PS-YOLO-plus on the full VisDrone training split.

psyolo train configs/full_visdrone.py:full-n --data data/visdrone
"""

import psyolo

# Untuned: no run of this length has been measured. The wider zoom range is meant to limit overfitting.
OVERRIDES = {"train.epochs": 300, "train.batch_size": 64, "train.nominal_batch_size": 64, "augment.zoom": 0.4}


@psyolo.register_config("full-n")
def build_nano_config() -> psyolo.Experiment:
    return psyolo.override(psyolo.get_config("ps-yolo-plus-n"), OVERRIDES)


@psyolo.register_config("full-s")
def build_small_config() -> psyolo.Experiment:
    return psyolo.override(psyolo.get_config("ps-yolo-plus-s"), OVERRIDES)
