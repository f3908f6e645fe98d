"""Which signal carries each lock message, and what a lock accepts as well formed."""

from __future__ import annotations

import re
from collections.abc import Sequence

from google.protobuf.message import Message

from temporal_threads.locks.protocol import go, names, rates, terms
from temporal_threads.locks.protocol.address import fit
from temporal_threads.locks.protocol.go import GoCallerRelease, GoHostGrant, GoHostRelease
from temporal_threads.locks.protocol.payloads import MAX_DURATION_MS, decode, decode_name, encode
from temporal_threads.proto.locks_pb2 import (
    Custody,
    Extend,
    HolderClosed,
    InUse,
    Member,
    Notice,
    Recall,
    Release,
    Report,
    Request,
    Resize,
    Revoke,
    Takes,
    Ticket,
)
from temporal_threads.runtime.signals import Envelope

_ProtobufMessage = (
    Ticket
    | Release
    | Extend
    | Report
    | Revoke
    | Member
    | Recall
    | InUse
    | Notice
    | HolderClosed
    | Custody
    | Resize
)
LockMessage = _ProtobufMessage | GoCallerRelease | GoHostGrant
"""Anything that a lock can receive. A request arrives as a ``Ticket``, which names its sender."""

_MAX_MESSAGE_BYTES = 4096
# This is far enough below the largest 64-bit number for a lock to go on counting.
_MAX_TOKEN = 2**62
_RUN_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")

# The signals whose one argument is a message. A request and a grant each have two arguments.
_MESSAGE_TYPES: dict[str, type[_ProtobufMessage]] = {
    names.RELEASE_SIGNAL: Release,
    names.EXTEND_SIGNAL: Extend,
    names.REPORT_SIGNAL: Report,
    names.REVOKE_SIGNAL: Revoke,
    names.MEMBER_SIGNAL: Member,
    names.RECALL_SIGNAL: Recall,
    names.IN_USE_SIGNAL: InUse,
    names.NOTICE_SIGNAL: Notice,
    names.CLOSED_SIGNAL: HolderClosed,
    names.CUSTODY_SIGNAL: Custody,
}
_SIGNAL_NAMES: dict[type[Message], str] = {kind: name for name, kind in _MESSAGE_TYPES.items()}


def signal_for(message: Message | GoHostRelease, sender: str = "") -> Envelope:
    """Give the signal that carries ``message``. A request needs its ``sender``'s workflow ID."""
    if isinstance(message, GoHostRelease):
        return message.envelope()
    if isinstance(message, Request):
        return Envelope(names.REQUEST_LOCK_SIGNAL_NAME, [encode(sender), encode(message)])
    if isinstance(message, Notice) and message.kind == Notice.GRANTED:
        # Every grant begins as the Go protocol's does, and a Go caller gets nothing more.
        release_name = encode(go.release_name(message.token))
        details = [encode(message)] if message.id else []
        return Envelope(names.ACQUIRE_LOCK_SIGNAL_NAME, [release_name, *details])
    return Envelope(_SIGNAL_NAMES[type(message)], [encode(message)])


def read_signal(name: str, args: Sequence[object], go_timeout_ms: int) -> LockMessage:
    """Give the message in a signal that a lock has received.

    Raises ``ValueError`` if it is malformed, which includes any that could leave the lock stuck.
    """
    if (token := go.released_token(name)) is not None:
        return GoCallerRelease(token)
    known = (names.REQUEST_LOCK_SIGNAL_NAME, names.ACQUIRE_LOCK_SIGNAL_NAME, *_MESSAGE_TYPES)
    if name not in known:
        raise ValueError("a lock takes no such signal")
    if not args:
        raise ValueError("it has no argument")
    message: _ProtobufMessage
    if name == names.REQUEST_LOCK_SIGNAL_NAME:
        message = _read_request(args, go_timeout_ms)
    elif name == names.ACQUIRE_LOCK_SIGNAL_NAME:
        if len(args) == 1:
            return GoHostGrant(go.read_release_name(args[0]))
        message = decode(args[1], Notice)
    else:
        message = decode(args[0], _MESSAGE_TYPES[name])
    _check(message)
    return message


def read_takes(argument: object) -> tuple[Sequence[Release], list[Ticket]]:
    """Give the withdrawals and the requests in a process's update, or raise ``ValueError``."""
    takes = decode(argument, Takes)
    if len(takes.withdrawals) + len(takes.requests) > rates.MAX_TAKES_PER_UPDATE:
        raise ValueError(f"it has more than {rates.MAX_TAKES_PER_UPDATE} messages")
    tickets = [Ticket(request=request) for request in takes.requests]
    for ticket in tickets:
        if not ticket.request.id or not rates.is_from_process(ticket):
            raise ValueError("each request needs an id and a rate, and has no run_id")
        terms.check_lab_terms(ticket.request)
        _check(ticket)
    return takes.withdrawals, tickets


def _read_request(args: Sequence[object], go_timeout_ms: int) -> Ticket | Resize:
    workflow_id = decode_name(args[0], "its first argument is not a workflow ID")
    if len(args) == 1:
        return go.caller_ticket(workflow_id, go_timeout_ms)
    request = decode(args[1], Request)
    terms.check_lab_terms(request)
    if request.HasField("resize"):
        return request.resize
    if request.loan:
        if not request.id or request.run_id or request.timeout_ms or request.permits:
            raise ValueError("a loan needs an id, and has no run_id, timeout or permits")
        if request.carry:
            raise ValueError("a loan cannot be carried")
    elif not request.id or not _RUN_ID.fullmatch(request.run_id):
        raise ValueError("it needs an id and a run_id")
    if max(request.timeout_ms, request.grace_ms) > MAX_DURATION_MS:
        raise ValueError("its timeout or grace is over 100 years")
    return Ticket(workflow_id=workflow_id, request=request)


def _check(message: _ProtobufMessage) -> None:
    # A lock stores nothing of a ``HolderClosed``, which can name every permit of a semaphore.
    if message.ByteSize() > _MAX_MESSAGE_BYTES and not isinstance(message, HolderClosed):
        raise ValueError(f"it has more than {_MAX_MESSAGE_BYTES} bytes")
    match message:
        case Member(name=""):
            raise ValueError("the member has no name")
        case Member() if terms.drains_or_restores(message):
            if message.version < names.LAB_VERSION or message.remove:
                raise ValueError(f"it needs version {names.LAB_VERSION}, and cannot remove as well")
        case Member(remove=False):
            _check_mutex_id(message.mutex_id, "mutex_id")
        case Report(id="") | Report(reporter=""):
            raise ValueError("it needs an id and a reporter")
        case Report() if message.lasts_ms > MAX_DURATION_MS:
            raise ValueError("it lasts for over 100 years")
        case Custody(closed=False) if not _RUN_ID.fullmatch(message.run_id):
            raise ValueError("it needs a run_id")
        case Notice() | Recall():
            _check_mutex_id(message.lock_id, "lock_id")
    if max(getattr(message, field, 0) for field in ("token", "next_token")) > _MAX_TOKEN:
        raise ValueError("its token is too high")


def _check_mutex_id(text: str, field: str) -> None:
    """A pool will signal this ID, and the server would reject a command with an invalid one."""
    if not text.startswith("mutex:") or fit(text) != text:
        raise ValueError(f"its {field} is not the workflow ID of a mutex")
