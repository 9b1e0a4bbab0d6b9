import copy
import functools
from pathlib import Path

import pytest

import psyolo
from psyolo.checkpoint.migrations import FORMAT_VERSION, migrate_metadata, migrate_tensor_names
from psyolo.config.experiment import Experiment
from psyolo.config.fingerprint import fingerprint_dependencies
from psyolo.errors import UserError

PATH = Path("run/config.json")
RENAMED_SETTINGS = [
    ("train", "optimiser", "optimizer", "muon"),
    ("train", "first_boxes", "box_init", "small"),
    ("train", "hold_share", "lr_hold_fraction", 0.25),
    ("train", "final_rate_share", "final_lr_factor", 0.5),
    ("train", "decay_every", "lr_update_interval", "batch"),
    ("train", "muon_rate", "muon_lr", 0.03),
    ("train", "warmup_bias_rate", "warmup_bias_lr", 0.05),
    ("loss", "score_power", "assigner_alpha", 0.75),
    ("loss", "overlap_power", "assigner_beta", 4.0),
    ("loss", "min_side", "assigner_min_size", 10),
]


def migrate_format_2(**metadata):
    migrated = migrate_metadata({"format_version": 2, **metadata}, PATH)
    assert migrated.pop("format_version") == FORMAT_VERSION
    return migrated


@pytest.mark.parametrize(("section", "old_key", "new_key", "value"), RENAMED_SETTINGS)
def test_setting_is_renamed_in_config_overrides_and_weights(section, old_key, new_key, value):
    def make_metadata(key):
        return {
            "experiment": {section: {key: value}},
            "overrides": {f"{section}.{key}": value, "train.epochs": 3},
            "training": {"experiment": {section: {key: value}}},
        }

    assert migrate_format_2(**make_metadata(old_key)) == make_metadata(new_key)
    experiment = psyolo.override(psyolo.Experiment(), {f"{section}.{new_key}": value})
    assert getattr(getattr(experiment, section), new_key) == value


@pytest.mark.parametrize(
    ("old_mode", "new_mode"), [("replay", "cuda-graphs"), ("graphs", "inductor-cuda-graphs"), ("on", "on")]
)
def test_compile_mode_is_renamed_wherever_it_is_saved(old_mode, new_mode):
    def make_metadata(mode, **resolved):
        return {
            "experiment": {"train": {"compile": mode}},
            "training": {"experiment": {"train": {"compile": mode}}},
            "overrides": {"train.compile": mode},
            "resolved": {"compile": mode, **resolved},
            "resumed": [{"resolved": {"compile": mode, **resolved}}],
        }

    assert migrate_format_2(**make_metadata(old_mode)) == make_metadata(new_mode, loader="host")


def test_provenance_keys_are_renamed_in_each_resumed_entry():
    old = {"resolved": {"levels": [1, 9], "first_boxes": "paper"}, "inputs": {"own_parts": "ab"}}
    new = {
        "resolved": {"intensity_range": [1, 9], "box_init": "paper", "loader": "host"},
        "inputs": {"custom_code": "ab"},
    }
    empty = {"resolved": None, "inputs": None}
    resumed = [copy.deepcopy(old), empty, copy.deepcopy(old)]
    assert migrate_format_2(**old, resumed=resumed) == {**new, "resumed": [new, empty, new]}


def test_renamed_input_keeps_its_position_for_the_study_hash():
    migrated = migrate_format_2(inputs={"own_parts": "ab", "weights": "cd"})
    assert list(migrated["inputs"].items()) == [("custom_code", "ab"), ("weights", "cd")]


def test_export_metadata_without_kind_gets_intensity_range():
    migrated = migrate_format_2(preprocessing={"levels": [1, 9], "divide_by": 255}, training={})
    assert migrated == {"preprocessing": {"intensity_range": [1, 9], "divide_by": 255}, "training": {}}


def test_format_1_weights_get_no_intensity_range():
    migrated = migrate_metadata({"format_version": 1, "kind": "weights"}, PATH)
    assert migrated["preprocessing"]["intensity_range"] is None


def test_migration_does_not_modify_its_argument():
    metadata = {"format_version": 2, "experiment": {"train": {"optimiser": "sgd"}}}
    assert migrate_metadata(metadata, PATH)["experiment"] == {"train": {"optimizer": "sgd"}}
    assert metadata == {"format_version": 2, "experiment": {"train": {"optimiser": "sgd"}}}


def test_current_format_is_not_migrated():
    metadata = {"format_version": FORMAT_VERSION, "resolved": {"levels": 3}}
    assert migrate_metadata(metadata, PATH) == metadata
    tensors = {"network.neck.p4.shares": 0}
    assert migrate_tensor_names(tensors, FORMAT_VERSION, "bifpn") == tensors


def test_newer_format_is_rejected():
    with pytest.raises(UserError, match=f"format version {FORMAT_VERSION + 1}, which needs a newer psyolo"):
        migrate_metadata({"format_version": FORMAT_VERSION + 1}, PATH)


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        None,
        {"format_version": 0},
        {"format_version": "two"},
        {"format_version": float("inf")},
        {"format_version": 2, "experiment": []},
        {"format_version": 2, "experiment": {"train": {"compile": []}}},
        {"format_version": 2, "resumed": [1]},
        {"format_version": 2, "nested": functools.reduce(lambda inner, _: [inner], range(2000), [])},
    ],
)
def test_corrupt_metadata_is_rejected_with_its_path(metadata):
    with pytest.raises(UserError, match=r"config\.json is corrupt"):
        migrate_metadata(metadata, PATH)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("neck", "old_name", "new_name"),
    [
        ("bifpn", "neck.p4.shares", "neck.p4.fusion_weights"),
        ("bifpn-prose", "network.neck.n3.shares", "model.neck.n3.fusion_weights"),
        ("bifpn", "average.neck.n5.shares", "ema.neck.n5.fusion_weights"),
        ("bifpn", "exp_avg_sq.neck.p3.shares", "exp_avg_sq.neck.p3.fusion_weights"),
        ("pafpn", "network.head.average.weight", "model.head.average.weight"),
        # Tensors of custom components keep their names.
        ("custom", "network.neck.p4.shares", "model.neck.p4.shares"),
        ("bifpn", "neck.p4.node.units.0.shares", "neck.p4.node.units.0.shares"),
        ("bifpn", "head.neck.gate.shares", "head.neck.gate.shares"),
        ("bifpn", "gradient.backbone.stem.neck.gate.shares", "gradient.backbone.stem.neck.gate.shares"),
    ],
)
def test_only_built_in_tensor_names_are_migrated(version, neck, old_name, new_name):
    assert migrate_tensor_names({old_name: 7}, version, neck) == {new_name: 7}


@pytest.mark.parametrize(
    ("name", "old_digest"), [("hit-uav-n", "9a9e48c23bb5c7be"), ("visdrone-quarter-n", "eaf2d0144785fd7d")]
)
def test_digest_of_released_pretrained_file_becomes_current_one(name, old_digest):
    inputs = fingerprint_dependencies(Experiment(train={"weights": name}))
    assert migrate_format_2(inputs={"weights": old_digest})["inputs"] == inputs
