"""Handing a feature's state to the next run at continue-as-new.

A feature names its section once, at module level, and uses it from any run::

    TALLY = Section("tally", Tally)

    earlier = run.part(CarryOver).inherited(TALLY)    # None, unless the previous run left one
    run.part(CarryOver).provide(TALLY, make_tally)    # make_tally() gives a Tally, or None

The provider is called when the run continues as new, after every thread has ended and every
finalizer has run. It may be called more than once, so it must change nothing. A feature that has
to wait for something first also joins ``Continuation`` as a ``Participant``.

A section crosses one link only. To keep it for a later run, provide it again. A cron run inherits
nothing, nor by default does a retry. A run that is reset inherits what the original did.

The state travels in the memo. Of the ways to reach the next run, only that passes the codec
without changing the run method's arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Generic, TypeVar, cast

from google.protobuf.message import Message
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.worker import ContinueAsNewInput

from temporal_threads.errors import LimitError
from temporal_threads.proto.carried_pb2 import CarriedState
from temporal_threads.runtime import wire
from temporal_threads.runtime.budget import Budget, payload_size
from temporal_threads.runtime.run import Run

M = TypeVar("M", bound=Message)

MEMO_KEY = "temporal-threads.carried"
HEADER_PREFIX = "memo:"


def restore_memo(info: workflow.Info) -> None:
    """Put back our entries, which also go as headers where the server drops the memo.

    The time-skipping server does that at continue-as-new.
    """
    for name, payload in info.headers.items():
        key = name.removeprefix(HEADER_PREFIX)
        if name.startswith(f"{HEADER_PREFIX}temporal-threads.") and key not in info.raw_memo:
            cast("dict[str, Payload]", info.raw_memo)[key] = payload


@dataclass(frozen=True)
class Section(Generic[M]):
    """One feature's part of the carried state. Its name and its type are a stored format."""

    name: str
    kind: type[M]
    reaches_retries: bool = False
    """Whether the retry of a run that has failed inherits what that run did."""


class CarryOver:
    """Reads what the previous run has left, and writes the next run's memo."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._providers: dict[str, Callable[[], Message | None]] = {}
        self._entries: dict[str, RawValue] = {}
        self._keeps_own_memo = False
        self._inherited: dict[str, bytes] = {}
        self._is_retry = False
        if MEMO_KEY in run.info.raw_memo:
            state = CarriedState.FromString(run.info.raw_memo[MEMO_KEY].data)
            self._is_retry = state.for_retry or (
                run.info.attempt > 1 and not run.info.cron_schedule
            )
            if self._is_retry or state.from_run_id == run.info.continued_run_id:
                self._inherited = {each.name: each.message for each in state.sections}

    def inherited(self, section: Section[M]) -> M | None:
        """Give a copy of what the run that continued as this one put in ``section``."""
        data = self._inherited.get(section.name)
        if data is None or (self._is_retry and not section.reaches_retries):
            return None
        return section.kind.FromString(data)

    def provide(self, section: Section[M], provider: Callable[[], M | None]) -> None:
        """Hand ``provider()`` to the next run, unless it is None. This replaces any earlier one."""
        self._providers[section.name] = provider

    def set_entry(self, key: str, value: RawValue) -> None:
        """Give the next run a memo entry of its own, for a format that is older than sections."""
        self._entries[key] = value

    def note_request(self, request: ContinueAsNewInput) -> None:
        # A request without a memo keeps this run's. The user's interceptors may yet add to it.
        self._keeps_own_memo = not request.memo

    def has_sections(self) -> bool:
        """Whether the next run would inherit any section, if it began now."""
        return any(provider() is not None for provider in self._providers.values())

    def memo_size(self, request: ContinueAsNewInput) -> int:
        """Give the bytes that the next run's memo would take, if it began now."""
        return payload_size(self._memo(request, self._own_entries()).values())

    def add_to(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        """Give the request with the state in its memo. Raises ``LimitError`` if that is too big."""
        entries = self._own_entries()
        if not entries:
            return request
        memo = self._memo(request, entries)
        size, most = payload_size(memo.values()), self._run.part(Budget).max_payload
        if size > most and self.has_sections():
            raise LimitError(
                f"cannot continue as new: the memo, with the carried state, takes {size:,} bytes, "
                f"and {most:,} can be carried: make the workflow's own memo smaller",
                limit="payload_bytes",
            )
        if self._run.settings.skips_time:
            copies = {HEADER_PREFIX + key: value.payload for key, value in entries.items()}
            request = replace(request, headers={**request.headers, **copies})
        return replace(request, memo=memo)

    def _memo(self, request: ContinueAsNewInput, entries: dict[str, RawValue]) -> dict[str, object]:
        kept = self._run.info.raw_memo if self._keeps_own_memo else {}
        raw = {key: RawValue(value) for key, value in kept.items()}
        return {**raw, **(request.memo or {}), **entries}

    def _own_entries(self) -> dict[str, RawValue]:
        state = CarriedState(from_run_id=self._run.info.run_id)
        for name, provider in self._providers.items():
            if (message := provider()) is not None:
                state.sections.add(name=name, message=message.SerializeToString())
        # A stale entry is emptied and not removed, as an empty memo would mean "keep this run's".
        if not state.sections and MEMO_KEY not in self._run.info.raw_memo:
            return self._entries
        return {**self._entries, **_as_memo(state)}


def memo_for_retry(entry: Payload) -> dict[str, RawValue]:
    """Give the memo with which a new child inherits what a failed one did, from its ``entry``."""
    state = CarriedState.FromString(entry.data)
    state.for_retry = True
    return _as_memo(state)


def _as_memo(state: CarriedState) -> dict[str, RawValue]:
    return {MEMO_KEY: RawValue(wire.encode_binary(state))}
