import pytest

import psyolo
from psyolo.utils.config import format_differences


def test_override_accepts_hyphens_and_changes_only_named_settings():
    base = psyolo.Experiment()
    result = psyolo.override(base, {"train.batch-size": 8, "loss.nwd": True})
    assert format_differences(base, result) == [
        "`loss.nwd` false (now true)",
        "`train.batch_size` 32 (now 8)",
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.epoch": 1}, r"Unknown setting `train\.epoch`\. Did you mean `train\.epochs`"),
        ({"train.batch_size": 0}, r"`train\.batch_size` cannot be 0"),
    ],
)
def test_override_error_names_python_setting(overrides, message):
    with pytest.raises(psyolo.UserError, match=message):
        psyolo.override(psyolo.Experiment(), overrides)
