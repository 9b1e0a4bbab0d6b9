import pytest

from psyolo.config.presets import CONFIGS


@pytest.fixture(autouse=True)
def isolated_configs(monkeypatch):
    """Discard the configs that a test registers by loading a file."""
    monkeypatch.setattr(CONFIGS, "factories", dict(CONFIGS.factories))
