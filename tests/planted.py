"""Names and payloads that would run code if a tool obeyed the history that holds them."""

import importlib
import pickle
import sys

import pytest
from temporalio.api.common.v1 import Payload

MODULE = "planted_by_a_history"
CLASS = f"{MODULE}.Planted"
NAMES = [MODULE, CLASS, f"{MODULE}:Planted", f"{MODULE}.py"]
PAYLOADS = [
    # The data is a pickle that imports the module.
    Payload(metadata={"encoding": b"binary/pickle"}, data=f"c{MODULE}\nPlanted\n.".encode()),
    Payload(metadata={"encoding": b"json/protobuf", "messageType": CLASS.encode()}, data=b"{}"),
    Payload(metadata={"encoding": b"binary/protobuf", "messageType": CLASS.encode()}),
]


@pytest.fixture
def planted(tmp_path, monkeypatch):
    """Make ``MODULE`` importable, here and in subprocesses. Return the file that it creates."""
    imported = tmp_path / "imported"
    (tmp_path / f"{MODULE}.py").write_text(
        f"open({str(imported)!r}, 'w').close()\nclass Planted(Exception): ...\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    # Prove that the trap works, and then reset it.
    for trigger in (
        lambda: importlib.import_module(MODULE),
        lambda: pickle.loads(PAYLOADS[0].data),
    ):
        trigger()
        imported.unlink()
        del sys.modules[MODULE]
    return imported
