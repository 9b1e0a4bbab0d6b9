"""The two-level PS-YOLO-plus of the pretrained models, and an ablation of each of its techniques.

psyolo train configs/plus_ablation.py --data DATA
psyolo reproduce configs/plus_ablation.py --data HOLD_OUT_DIRECTORY --last  # written by tools/hold_out.py
"""

import psyolo

TWO_LEVELS = {
    "model.stage_widths": (64, 128, 256, 384),
    "model.stage_depths": (0, 2, 3, 1),
    "model.neck_depths": (1, 0, 0),
    "model.level_count": 2,
    "augment.crop": 256,
    "augment.zoom": 0.25,
    "train.image_size": 1280,
    "train.batch_size": 24,
}
SGD = {"train.optimizer": "sgd", "train.learning_rate": 0.01, "train.weight_decay": 0.0005}
# A whole image has the pixels of 25 crops, and an epoch of crops takes four from each image.
MOSAICS = {"augment.crop": None, "augment.mosaic": 1, "augment.shift": 0.1, "train.epochs": 1}
SMALL_BATCH = {"train.batch_size": 2, "train.nominal_batch_size": 2}
ROWS = {
    "PS-YOLO-plus": {},
    "at 640 px": {"train.image_size": 640},
    "mosaics instead of crops": MOSAICS | SMALL_BATCH,
    "SGD instead of Muon": SGD,
    "class loss at 0.5": {"loss.class_gain": 0.5},
    "no positives for tiny boxes": {"loss.assigner_min_size": 0},
    "the paper's box initialization": {"train.box_init": "paper"},
}


@psyolo.register_config("plus-two-levels")
def build_two_level_config() -> psyolo.Experiment:
    return psyolo.override(psyolo.get_config("ps-yolo-plus-n"), TWO_LEVELS)


ingredients = psyolo.Study(
    [
        psyolo.Row(label, "plus-two-levels", {"train.epochs": 6} | overrides)
        for label, overrides in ROWS.items()
    ],
    title="Ablation of PS-YOLO-plus",
)
