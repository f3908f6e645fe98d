"""Today's library against earlier recordings.

If one fails, read docs/guides/contributing/compatibility.md.
"""

import pytest

from tests.histories import privacy, store


@pytest.mark.parametrize("name", store.NAMES)
async def test_every_stored_history_replays(name):
    assert store.files(name), f"record it: python -m tests.histories.record {name}"
    assert await store.divergences(name) == []


def test_every_recording_has_its_program_and_nothing_of_a_machine():
    files = list(store.RECORDED.rglob("*.json"))
    assert {file.parent.name for file in files} == set(store.NAMES)
    assert [leak for file in files for leak in privacy.leaks(file.read_bytes())] == []
