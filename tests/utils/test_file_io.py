import os

import pytest

from psyolo import UserError
from psyolo.utils.file_io import check_output_paths


def test_existing_output_requires_recognition(tmp_path):
    (path := tmp_path / "report.json").write_text("{}")
    check_output_paths([None], [tmp_path / "new.json", None, os.devnull])
    check_output_paths([], [path], lambda _: True)
    with pytest.raises(UserError, match="would be overwritten"):
        check_output_paths([], [path])
    with pytest.raises(UserError, match="would be overwritten"):
        check_output_paths([], [tmp_path], lambda _: True)


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_output_cannot_be_another_name_of_an_input(tmp_path, create_link):
    (tmp_path / "input").write_text("content")
    create_link(tmp_path / "input", tmp_path / "link")
    with pytest.raises(UserError, match="also an input"):
        check_output_paths([tmp_path / "input"], [tmp_path / "link"], lambda _: True)


def test_outputs_must_be_distinct(tmp_path):
    with pytest.raises(UserError, match="another output"):
        check_output_paths([], [tmp_path / "new", tmp_path / "directory" / ".." / "new"])
