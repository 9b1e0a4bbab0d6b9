import numpy as np
import pytest
import torch

import psyolo
from psyolo.checkpoint.weights import ModelMetadata, Weights
from psyolo.models.build import build_model
from psyolo.training.initialization import load_initial_weights, resolve_box_init


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    """Weights of ten classes whose tensors all differ from a new model's."""
    config, path = psyolo.get_config("ps-yolo-n").model, tmp_path_factory.mktemp("weights") / "a.safetensors"
    tensors = {name: tensor + 1 for name, tensor in build_model(config, 10).state_dict().items()}
    class_names = ("car", "bus", "van", *"abcdefg")
    Weights(tensors, ModelMetadata(model=config, class_names=class_names, image_size=64)).save(path)
    return path


@pytest.mark.parametrize(
    ("class_names", "saved_labels"),
    [(["boat", "Van", "car"], {1: 2, 2: 0}), ([f"new {label}" for label in range(10)], {})],
)
def test_load_initial_weights_maps_class_outputs_by_name(weights_path, class_names, saved_labels):
    saved = Weights.read(weights_path)
    model = build_model(saved.metadata.model, len(class_names))
    expected = dict(saved.tensors)
    for name in ("head.classes.weight", "head.classes.bias"):
        expected[name] = model.state_dict()[name].clone()
        for label, saved_label in saved_labels.items():
            expected[name][label] = saved.tensors[name][saved_label]
    load_initial_weights(weights_path, model, saved.metadata.model, class_names)
    torch.testing.assert_close(dict(model.state_dict()), expected, rtol=0, atol=0)


def test_plus_weights_of_other_widths_are_rejected():
    config = psyolo.get_config("ps-yolo-plus-n").model
    with pytest.raises(psyolo.UserError, match=r"has `model\.stage_widths`"):
        load_initial_weights("hit-uav-n", build_model(config, 1), config, ["car"])


@pytest.mark.parametrize(
    ("box_init", "large_count", "expected"),
    [("auto", 0, "small"), ("auto", 1, "paper"), ("paper", 0, "paper"), ("small", 100, "small")],
)
def test_auto_box_init_is_small_below_one_percent_of_large_objects(box_init, large_count, expected):
    object_sizes = np.where(np.arange(100) < large_count, 32, 31.9)
    assert resolve_box_init(box_init, object_sizes, min_stride=8) == expected
