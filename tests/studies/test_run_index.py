import json

import pytest

import psyolo
from psyolo.checkpoint.migrations import FORMAT_VERSION
from psyolo.config.fingerprint import fingerprint_dependencies
from psyolo.config.loader import USER_MODULES, load_user_module
from psyolo.studies.expansion import StudyOptions, expand_studies, load_studies
from psyolo.studies.run_index import RunIndex
from psyolo.utils.config import config_to_dict


def get_run_path(directory, experiment):
    return RunIndex(directory, {}).get_or_create_job("row", experiment).run_directory.path


def test_run_key_changes_with_component_code_but_not_with_added_rows(tmp_path):
    def get_first_run_path(layer, attentions):
        (path := tmp_path / "edited_component.py").write_text(
            "import psyolo, torch\n"
            f"psyolo.register_attention('edited')(lambda channels: torch.nn.{layer}())\n"
            f"study = psyolo.Study.grid('ps-yolo-n', {{'model.attention': {attentions}}})\n"
        )
        rows = expand_studies(load_studies(path), StudyOptions())["study"]
        return get_run_path(tmp_path, rows[0].experiments[0])

    original_path = get_first_run_path("ReLU", ["edited"])
    assert get_first_run_path("ReLU", ["edited", "none"]) == original_path
    assert get_first_run_path("GELU", ["edited"]) != original_path


def test_run_key_changes_with_module_that_component_imports(tmp_path):
    (tmp_path / "importing_component.py").write_text(
        "import psyolo\nfrom imported_layers import Layer\n"
        "psyolo.register_attention('importing')(lambda _: Layer())\n"
    )
    experiment = psyolo.override(psyolo.get_config("yolo11-n"), {"model.attention": "importing"})

    def get_run_path_with_layer(layer):
        (tmp_path / "imported_layers.py").write_text(f"from torch.nn import {layer} as Layer\n")
        load_user_module(tmp_path / "importing_component.py")
        return get_run_path(tmp_path, experiment)

    original_path = get_run_path_with_layer("ReLU")
    assert get_run_path_with_layer("Sigmoid") != original_path
    assert get_run_path_with_layer("ReLU") == original_path


def test_format_2_run_with_custom_code_and_initial_weights_is_reused(tmp_path):
    """Migration reorders both the renamed settings and the keys of `inputs`."""
    (tmp_path / "saved_component.py").write_text(
        "import psyolo, torch\npsyolo.register_attention('saved')(lambda _: torch.nn.ReLU())\n"
    )
    load_user_module(tmp_path / "saved_component.py")
    overrides = {"model.attention": "saved", "train.weights": "hit-uav-n", "train.optimizer": "muon"}
    experiment = psyolo.override(psyolo.get_config("yolo11-n"), overrides)
    settings, inputs = config_to_dict(experiment), fingerprint_dependencies(experiment)
    settings["train"]["optimiser"] = settings["train"].pop("optimizer")
    inputs = {"own_parts": inputs["custom_code"], "weights": inputs["weights"]}
    saved = {"format_version": 2, "experiment": settings, "overrides": {}, "data": {}, "inputs": inputs}
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "config.json").write_text(json.dumps(saved))
    assert get_run_path(tmp_path, experiment) == tmp_path / "old"


@pytest.mark.parametrize(("batch_size", "is_reused"), [("auto", True), (24, True), (8, False)])
def test_run_with_resolved_settings_serves_auto_and_explicit_rows(tmp_path, batch_size, is_reused):
    base = psyolo.get_config("ps-yolo-plus-n")
    resolved = psyolo.override(base, {"train.batch_size": 24, "train.image_size": 960})
    saved = {"format_version": FORMAT_VERSION, "experiment": config_to_dict(resolved), "data": {}}
    saved |= {"overrides": {}, "auto_settings": ["train.batch_size", "train.image_size"]}
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "config.json").write_text(json.dumps(saved))
    path = get_run_path(tmp_path, psyolo.override(base, {"train.batch_size": batch_size}))
    assert (path == tmp_path / "old") == is_reused


@pytest.mark.parametrize(
    "patch",
    [
        "constants.gain = GAIN",
        "alias = constants\nalias.gain = GAIN",
        "setattr(constants, 'gain', GAIN)",
        "def apply():\n    constants.gain = GAIN\napply()",
        "if True:\n    constants.gain = GAIN\n    other = psyolo.Study.variants('ps-yolo-n', [])",
    ],
)
def test_run_key_changes_with_study_file_that_patches_imported_code(tmp_path, patch):
    (tmp_path / "patched_constants.py").write_text("gain = 1\n")
    path, experiment = tmp_path / "patching_study.py", psyolo.get_config("ps-yolo-n")

    def get_run_path_with_code(code):
        path.write_text(f"import psyolo\nimport patched_constants as constants\n{code}\n")
        module_name = load_user_module(path).__name__
        try:
            assert get_run_path(tmp_path, experiment) == unpatched_path  # a row of another file
            return RunIndex(tmp_path, {}).get_or_create_job("row", experiment, [path]).run_directory.path
        finally:
            del USER_MODULES[module_name]

    unpatched_path = get_run_path(tmp_path, experiment)
    assert get_run_path_with_code("values = {}\nvalues['gain'] = constants.gain") == unpatched_path
    run_paths = {get_run_path_with_code(patch.replace("GAIN", gain)) for gain in "232"}
    assert len(run_paths - {unpatched_path}) == 2
