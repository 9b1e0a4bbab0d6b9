import pytest

import psyolo
from psyolo.checkpoint.weights import Weights
from psyolo.training.fine_tuning import (
    compute_fine_tuning_defaults,
    derive_run_name,
    is_weights_argument,
    read_base_experiment,
)

NAME = "visdrone-quarter-n"


def resolve_experiment(experiment, overrides, image_count=50):
    experiment = psyolo.override(experiment, overrides)
    return psyolo.override(experiment, compute_fine_tuning_defaults(experiment, overrides, image_count))


def test_weights_and_plus_preset_give_same_model_image_size_and_schedule():
    metadata = Weights.read(NAME).metadata
    bases = read_base_experiment(NAME), psyolo.get_config("ps-yolo-plus-n")
    from_weights, from_preset = (resolve_experiment(base, {"train.weights": NAME}) for base in bases)
    assert from_weights.model == from_preset.model == metadata.model
    assert from_weights.train == from_preset.train
    assert (from_preset.train.image_size, from_preset.train.epochs) == (metadata.image_size, 50)
    assert from_preset.train.muon_lr < bases[1].train.muon_lr


def test_overrides_take_precedence_even_with_values_of_preset():
    preset = psyolo.get_config("ps-yolo-plus-n")
    overrides = {
        "train.weights": NAME,
        "train.image_size": "auto",
        "train.epochs": 100,
        "model.level_count": 4,
    }
    experiment = resolve_experiment(preset, overrides)
    assert (experiment.train.image_size, experiment.train.epochs) == ("auto", 100)
    assert experiment.model.level_count == 4


def test_custom_config_keeps_settings_that_it_changes():
    config = psyolo.override(
        psyolo.get_config("ps-yolo-plus-n"), {"train.epochs": 7, "train.image_size": 320}
    )
    train = resolve_experiment(config, {"train.weights": NAME}).train
    assert (train.epochs, train.image_size, train.learning_rate) == (7, 320, 0.0005)


def test_config_that_sets_weights_keeps_its_model_and_schedule():
    config = psyolo.override(psyolo.get_config("ps-yolo-plus-n"), {"train.weights": NAME})
    experiment, metadata = resolve_experiment(config, {}), Weights.read(NAME).metadata
    assert experiment.train == psyolo.override(config.train, {"image_size": metadata.image_size})
    assert experiment.model == config.model


@pytest.mark.parametrize(
    ("image_count", "expected"), [(12, 0.00125), (100, 0.0025), (200, 0.005), (5000, 0.005)]
)
def test_lr_is_lower_for_few_images(image_count, expected):
    assert (
        resolve_experiment(read_base_experiment(NAME), {"train.weights": NAME}, image_count).train.muon_lr
        == expected
    )


@pytest.mark.parametrize(("image_count", "expected"), [(12, 17), (50, 4), (200, 1), (5000, 1)])
def test_epoch_has_at_least_200_crops(image_count, expected):
    experiment = resolve_experiment(read_base_experiment(NAME), {"train.weights": NAME}, image_count)
    assert experiment.augment.crops_per_image == expected


def test_weights_arguments_are_distinguished_from_configs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("run", "ps-yolo-n"):
        (tmp_path / name).mkdir()
    (tmp_path / "config.py").touch()
    assert all(map(is_weights_argument, [NAME, "run", tmp_path / "run", "missing.safetensors"]))
    assert not any(map(is_weights_argument, ["ps-yolo-n", "config.py", "config.py:name", "misspelled"]))


@pytest.mark.parametrize(("weights", "expected"), [(NAME, NAME), ("runs/a/best.safetensors", "a")])
def test_run_is_named_after_initial_weights(weights, expected):
    assert derive_run_name(weights) == f"{expected}-finetune"
