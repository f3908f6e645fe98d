import base64
import json

import pytest

from temporal_threads import spawn_each
from temporal_threads.fanout import shards
from tests.histories import privacy, store
from tests.histories.record import Refused, record


@pytest.fixture(scope="module")
async def recorded(temporal_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    await record("shards", temporal_server.address, folder)
    return folder


async def test_a_recording_is_never_replaced(recorded, temporal_server):
    before = {file: file.read_bytes() for file in store.files("shards", recorded)}
    with pytest.raises(Refused, match="never replaced"):
        await record("shards", temporal_server.address, recorded)
    assert {file: file.read_bytes() for file in store.files("shards", recorded)} == before
    assert [file.name for file in before] == ["01-main.json", "02-job.json", "03-job.json"]


async def test_a_library_that_changes_its_command_order_is_caught(recorded, monkeypatch):
    assert await store.divergences("shards", recorded) == []

    def backwards(job, items, *args, **options):
        return spawn_each(job, list(items)[::-1], *args, **options)

    monkeypatch.setattr(shards, "spawn_each", backwards)
    [found] = await store.divergences("shards", recorded)
    assert found.startswith("01-main.json at event 5, ActivityTaskScheduled")


@pytest.mark.parametrize("secret", ['  File "/home/ada/flow.py", line 1', "4242@laptop.local"])
def test_a_leak_is_found_inside_nested_payloads(secret):
    data = json.dumps(secret).encode()
    for _ in range(3):
        assert privacy.leaks(data)
        data = json.dumps({"data": base64.b64encode(data).decode()}).encode()
