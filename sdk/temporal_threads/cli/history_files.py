"""Reading a history file, as Temporal's CLI, Web UI and SDKs save it."""

import json
import re
import sys
from pathlib import Path

from google.protobuf.json_format import ParseError
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import WorkflowHistory

from temporal_threads.client import events
from temporal_threads.compat import error_texts

# In protobuf's JSON a payload's encoding is in base64, so it never looks like this.
_SPELLED_OUT_ENCODING = re.compile(r"(json|binary)/.*")


class BadHistory(Exception):
    """A file is not a usable history. The message says why, and how to get a good one."""


def read_history(source: str, workflow_id: str | None) -> WorkflowHistory:
    """Read and validate the history in the file ``source``, or on stdin if that is ``-``.

    ``workflow_id`` is used if the history does not have its own. With neither, the ID is empty.
    """
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
    except OSError as error:
        raise BadHistory(error.strerror) from None
    found = sorted(_parse(data), key=lambda event: event.event_id)
    _check(found)
    own = found[0].workflow_execution_started_event_attributes.workflow_id
    if own and workflow_id and own != workflow_id:
        raise BadHistory(f"it is of workflow {own!r}, not {workflow_id!r}: leave out --workflow-id")
    return WorkflowHistory(own or workflow_id or "", found)


def _parse(data: bytes) -> list[HistoryEvent]:
    try:
        document = json.loads(data, object_hook=_refuse_readable_payload)
    except (ValueError, RecursionError) as error:
        problem = f"not JSON ({error})" if data.strip() else "empty"
        raise BadHistory(
            f"it is {problem}: save it with `temporal workflow show --output json`"
        ) from None
    # The server's HTTP API nests the events under "history", and older tools saved a bare list.
    if isinstance(document, dict):
        document = document.get("history", document)
    listed = document.get("events") if isinstance(document, dict) else document
    if not listed or not isinstance(listed, list):
        raise BadHistory('it has no "events": save it with `temporal workflow show --output json`')
    parsed: list[HistoryEvent] = []
    for number, event in enumerate(listed, 1):
        try:
            parsed += WorkflowHistory.from_json("", {"events": [event]}).events
        except (ParseError, ValueError, TypeError) as error:
            reason = error_texts.history_parse_reason(error)
            raise BadHistory(f"entry {number} is not a history event: {reason}") from None
    return parsed


def _refuse_readable_payload(value: dict[str, object]) -> dict[str, object]:
    """Refuse a payload in the Web UI's "Human Readable" form.

    protobuf would take its text for base64, and the workflow would get the wrong bytes.
    """
    metadata = value.get("metadata")
    encoding = metadata.get("encoding") if isinstance(metadata, dict) else None
    if isinstance(encoding, str) and _SPELLED_OUT_ENCODING.fullmatch(encoding):
        raise BadHistory(
            'its payloads are "Human Readable", which loses their exact bytes: '
            'download it from the Web UI as "Encoded"'
        )
    return value


def _check(found: list[HistoryEvent]) -> None:
    """Refuse a damaged history, for which the replayer would blame the code or never answer."""
    for number, event in enumerate(found, 1):
        if event.event_id != number:
            if event.event_id < 1:
                raise BadHistory('an event has no "eventId"')
            if event.event_id < number:
                raise BadHistory(f"it has event {event.event_id} twice: a file is for one run")
            raise BadHistory(f"event {number} is missing: save the whole history, unfiltered")
        if event.worker_may_ignore:
            continue
        kind = events.kind_of(event)
        if not kind or not event.event_type or not _is_type_of(event, kind):
            raise BadHistory(
                f"event {number} lacks its type or its attributes, or is newer than this temporalio"
            )
        if not event.HasField("event_time"):
            raise BadHistory(f'event {number} has no "eventTime"')
    start = found[0].workflow_execution_started_event_attributes
    if not start.workflow_type.name:
        raise BadHistory("event 1 is not the start of a workflow, with its type")


def _is_type_of(event: HistoryEvent, kind: str) -> bool:
    """Return whether the event's type is the one that goes with attributes of this kind."""
    return events.type_name(event).lower() == kind.replace("_", "")
