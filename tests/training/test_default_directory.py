from psyolo.training.run import find_default_directory
from tests.support.dataset_writers import write_file


def test_default_directory_is_last_run_on_resume_and_first_unused_otherwise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("custom-2", "custom-10", "custom-fast-11"):
        write_file(tmp_path / "runs" / name / "config.json", "{}")
    assert find_default_directory("custom", resume=True).path.name == "custom-10"
    assert find_default_directory("custom", resume=False).path.name == "custom"
