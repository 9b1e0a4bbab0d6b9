import pytest

import psyolo
from psyolo.config.presets import apply_recipe


@pytest.mark.parametrize(
    ("name", "recipe", "expected_name"),
    [("ps-yolo-s", "fast", "ps-yolo-s-fast"), ("ps-yolo-s-fast", "paper", "ps-yolo-s")],
)
def test_apply_recipe_replaces_all_settings_of_previous_recipe(name, recipe, expected_name):
    assert apply_recipe(psyolo.get_config(name), recipe) == psyolo.get_config(expected_name)
