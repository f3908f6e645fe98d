"""Record the histories of programs that have none: python -m tests.histories.record NAME..."""

import argparse
import asyncio
import json
import logging
import re
import sys
import tempfile
from pathlib import Path

from temporalio import activity
from temporalio.api.history.v1 import History
from temporalio.client import WorkflowHistory

from temporal_threads.cli.definitions import find_definitions
from temporal_threads.cli.logs import show_logs
from temporal_threads.client import events
from temporal_threads.client.replay import has_progress
from temporal_threads.testing import Harness
from temporal_threads_dev_server import DevServer
from tests.histories import privacy, store
from tests.histories.stage import Stage

_MOST_BYTES = 250_000
_MOST_SECONDS = 120


class Refused(Exception):
    pass


async def record(name: str, address: str, folder: Path = store.RECORDED) -> None:
    """A recording appears whole, and only once it has replayed from its files."""
    _refuse_overwrite(name, folder)
    with privacy.without_tracebacks():
        histories = [history for history in await _play(name, address) if has_progress(history)]
    texts = {_file_name(n, history): _text(history) for n, history in enumerate(histories, 1)}
    if found := [leak for text in texts.values() for leak in privacy.leaks(text.encode())]:
        raise Refused(f"the histories of {name} tell of this machine: {found[:3]}")
    if (size := sum(map(len, texts.values()))) > _MOST_BYTES:
        raise Refused(f"the histories of {name} take {size:,} bytes: make the program smaller")
    folder.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        draft = Path(scratch, name)
        draft.mkdir()
        for file, text in texts.items():
            (draft / file).write_text(text, encoding="utf-8")
        if found := await store.divergences(name, Path(scratch)):
            raise Refused(f"{name} does not replay from its files: {found[0]}")
        draft.rename(folder / name)


def _refuse_overwrite(name: str, folder: Path) -> None:
    if store.files(name, folder):
        raise Refused(
            f"{name} is recorded already, and a recording is never replaced: "
            "see docs/guides/contributing/compatibility.md"
        )


async def _play(name: str, address: str) -> list[WorkflowHistory]:
    module = store.program(name)
    found = find_definitions([module])
    async with Harness.connect(
        address,
        limits=getattr(module, "LIMITS", None),
        identity=privacy.IDENTITY,
    ) as harness:
        stage = Stage(harness)
        async with harness.worker(found.workflows, [*found.activities, stage.step]):
            async with asyncio.timeout(_MOST_SECONDS):
                await harness.unless_task_fails(module.play(stage))
            return await harness.histories()


def _file_name(number: int, history: WorkflowHistory) -> str:
    kind = re.sub(r"\W+", "-", events.workflow_type(history).rpartition(".")[2])
    return f"{number:02}-{kind}.json"


def _text(history: WorkflowHistory) -> str:
    """The SDK's JSON, an event a line."""
    copy = History(events=history.events)
    privacy.scrub(copy)
    listed = WorkflowHistory(history.workflow_id, copy.events).to_json_dict()["events"]
    lines = ",\n".join(json.dumps(event, separators=(",", ":")) for event in listed)
    return f'{{"events":[\n{lines}\n]}}\n'


async def _record_all(names: list[str]) -> None:
    for name in names:
        _refuse_overwrite(name, store.RECORDED)
    for name in names:
        # A server each, so that no lock has a past.
        async with DevServer() as server:
            await record(name, server.address)
        print(f"{name}: {len(store.files(name))} histories", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.histories.record", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(store.NAMES))
    parser.add_argument("--missing", action="store_true", help="every program with no recording")
    given = parser.parse_args()
    if bool(given.names) == given.missing:
        parser.error("give either names or --missing")
    if unknown := sorted(set(given.names) - set(store.NAMES)):
        parser.error(f"there is no program {', '.join(unknown)} in tests/histories/programs")
    show_logs(brief=True)
    # The programs fail activities on purpose.
    activity.logger.base_logger.setLevel(logging.ERROR)
    try:
        asyncio.run(_record_all(given.names or [n for n in store.NAMES if not store.files(n)]))
    except Refused as refusal:
        sys.exit(f"error: {refusal}")


if __name__ == "__main__":
    main()
