"""Windows is only imitated here, in the processes that a test starts: see imitation/."""

import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def imitation(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).with_name("imitation")))
    for name in list(os.environ):
        if name.startswith("TEMPORAL_") and name != "TEMPORAL_CLI":
            monkeypatch.delenv(name)
    monkeypatch.setenv("TEMPORAL_CONFIG_FILE", str(tmp_path / "temporal.toml"))
