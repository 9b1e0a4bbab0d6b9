"""What each command passes to its api function, prints and writes."""

import inspect
import json
from pathlib import Path
from unittest.mock import Mock

import pytest

import psyolo
from psyolo.cli.commands import app
from tests.support.factories import get_cli_error, run_cli

CONFIG_DIRECTORY = Path(__file__).parents[2] / "configs"


@pytest.fixture
def mock_api(monkeypatch):
    """A function that replaces a function of `psyolo` with a mock, and returns the mock."""

    def patch_function(name, **options):
        monkeypatch.setitem(vars(psyolo), name, Mock(**options))
        return vars(psyolo)[name]

    return patch_function


@pytest.mark.parametrize("name", "check train predict export reproduce compare figures bench".split())  # noqa: SIM905
def test_command_defaults_match_python_defaults(name):
    python_parameters = inspect.signature(getattr(psyolo, name)).parameters
    for parameter in inspect.signature(app[name].default_command).parameters.values():
        if parameter.default is not parameter.empty and parameter.name in python_parameters:
            expected = python_parameters[parameter.name].default
            assert str(parameter.default or None) == str(expected or None), parameter.name


def test_info_without_model_lists_configs(capsys, tmp_path):
    run_cli("info", "--json", tmp_path / "configs.json")
    assert "yolo11-s-faster-bifpn" in capsys.readouterr().out
    assert json.loads((tmp_path / "configs.json").read_text())["ps-yolo-s"]["model"]["head"] == "gscd"


def test_info_reports_overridden_settings(tmp_path, capsys):
    flags = ["--loss.nwd", "--train.patience", "null", "--lr=1e-3", "--augment.transforms", "{}"]
    run_cli("info", "yolo11-n", *flags, "--json", tmp_path / "info.json")
    report = json.loads((tmp_path / "info.json").read_text())
    assert (report["loss"]["nwd"], report["augment"]["transforms"]) == (True, {})
    assert (report["train"]["patience"], report["train"]["learning_rate"]) == (None, 0.001)
    assert report["parameters"] == 2_584_086
    assert {"2,584,086", "--train.learning-rate=0.001"} <= set(capsys.readouterr().out.split())


def test_info_on_file_with_several_configs_requires_name():
    path = CONFIG_DIRECTORY / "ablation.py"
    assert "ps-yolo-s-ciou, ps-yolo-s-prose" in get_cli_error("info", path)
    assert not psyolo.get_config(f"{path}:ps-yolo-s-ciou").loss.nwd


def test_edited_config_file_is_reloaded(tmp_path):
    text = "import psyolo\npsyolo.register_config('edited')(lambda: psyolo.Experiment(train={'epochs': N}))"
    for epochs in (1, 2):
        (tmp_path / "edited.py").write_text(text.replace("N", str(epochs)))
        assert psyolo.get_config(tmp_path / "edited.py").train.epochs == epochs


def test_predict_reads_number_as_camera_unless_it_is_a_path(mock_api, monkeypatch, tmp_path):
    predict = mock_api("predict", return_value=[])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "1").mkdir()
    for sources in (["0"], ["1"], ["0", "2"]):
        run_cli("predict", "weights", *sources)
    assert [call.args[1] for call in predict.call_args_list] == [0, ["1"], ["0", "2"]]


def test_predict_disables_malloc_trim(mock_api, monkeypatch):
    mock_api("predict", return_value=[])
    monkeypatch.setattr("psyolo.utils.host.disable_malloc_trim", disable_malloc_trim := Mock())
    run_cli("predict", "weights", "image.jpg")
    disable_malloc_trim.assert_called_once_with()


def test_reproduce_splits_detections_at_existing_path(mock_api, tmp_path):
    reproduce = mock_api("reproduce", return_value={})
    path = tmp_path / "lr=1.json"
    path.touch()
    run_cli("reproduce", "study", "--detections", f"model.scale=s={path}", "a=b:test-dev=missing.json")
    expected = {"model.scale=s": str(path), "a=b:test-dev": "missing.json"}
    assert reproduce.call_args.kwargs["detections"] == expected


@pytest.mark.parametrize("name", ["reproduce", "compare", "figures", "bench"])
def test_command_forwards_every_python_parameter(mock_api, name):
    signature = inspect.signature(getattr(psyolo, name))
    function = mock_api(name, side_effect=psyolo.UserError("stop"))
    get_cli_error(name, "argument")
    bound = signature.bind(*function.call_args.args, **function.call_args.kwargs)
    assert bound.arguments.keys() == signature.parameters.keys()


def test_eval_parses_class_map(mock_api):
    evaluate = mock_api("evaluate", side_effect=psyolo.UserError("stop"))
    command = ["eval", "weights", "--data", "dataset", "--class-map"]
    get_cli_error(*command, "van=car", "bus=")
    assert evaluate.call_args.kwargs["class_map"] == {"van": "car", "bus": None}
    assert "expected OLD=NEW" in get_cli_error(*command, "van")


def test_optional_list_setting_is_parsed_as_json(mock_api):
    check = mock_api("check", side_effect=psyolo.UserError("stop"))
    get_cli_error("check", "dataset", "--train.bands", "[3,2,1]")
    assert check.call_args.kwargs["overrides"] == {"train.bands": [3, 2, 1]}


def test_check_accepts_level_count(tmp_path):
    error = get_cli_error(
        "check", tmp_path / "missing", "--config", "ps-yolo-plus-n", "--model.level-count", 4
    )
    assert "missing" in error  # the overrides are validated before the dataset is opened
