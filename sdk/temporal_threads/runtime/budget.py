"""Keeping one run's history, signals and payloads under the server's limits.

Past these limits the server terminates the run, or refuses its workflow task for ever, and the
workflow's code sees nothing. So the library refuses work that might not fit, with ``LimitError``.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from temporalio import workflow

from temporal_threads.errors import LimitError
from temporal_threads.runtime import shares
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.pacing import Pacing
from temporal_threads.runtime.run import Run

CHILD_EVENTS = 9
"""The most events that a child workflow adds to its parent: three, and two workflow tasks."""
CHILD_END_EVENTS = 4
"""What a child workflow that has started has yet to add: its end, and one workflow task."""
ACTIVITY_EVENTS = 6
"""The most events that an activity adds: three, and one workflow task."""
SIGNAL_EVENTS = 5
"""The most events that sending a signal adds: two, and one workflow task."""
TIMER_EVENTS = 5
"""The most events that a timer adds: two, and one workflow task."""


class Reservation:
    """Room in the history for events that accepted work has yet to add.

    Every check of the history counts it as used, until it is released.
    """

    def __init__(self, total: _Reserved) -> None:
        self._total = total
        self._events = self._size = 0

    @property
    def size(self) -> int:
        return self._size

    def resize(self, *, events: int = 0, size: int = 0) -> None:
        """Reserve this many events and bytes, instead of what was reserved before."""
        self._total.events += events - self._events
        self._total.size += size - self._size
        self._events, self._size = events, size

    def release(self) -> None:
        self.resize()


class _Reserved:
    """The sum of one run's reservations."""

    events = 0
    size = 0


class ReserveAccess(NamedTuple):
    """Whether activities and timers may use the history that is kept for a clean-up."""

    cleaning_up: bool
    ever_refused: bool
    """Behind the gate, any refusal opens the reserve for the rest of the run."""


class Budget:
    """Says whether one run has room for more.

    The ``has_`` and ``check_`` methods change nothing, so they are safe to call from anywhere.
    A ``share`` is one of those in ``shares``.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._pacing = run.part(Pacing)
        self._reserved = _Reserved()
        self._access = ReserveAccess(cleaning_up=False, ever_refused=False)
        self.limits = run.settings.limits
        self.max_payload = int(self.limits.payload_bytes * shares.PAYLOAD_BEFORE_CODEC)
        """The largest payload that the library makes of users' values."""

    def reserve(self, *, events: int = 0, size: int = 0) -> Reservation:
        """Set room aside, without checking that there is any."""
        reservation = Reservation(self._reserved)
        reservation.resize(events=events, size=size)
        return reservation

    def has_room(self, share: float, *, events: int = 0, size: int = 0) -> bool:
        """Whether this much more, on top of the reservations, fits in ``share`` of the history."""
        reserved = self._reserved
        return self._limit_passed(share, events + reserved.events, size + reserved.size) is None

    def check_room(self, what: str, share: float, *, events: int = 0, size: int = 0) -> None:
        """Raise ``LimitError`` for the action ``what``, unless ``has_room``."""
        self._check(what, share, events + self._reserved.events, size + self._reserved.size)

    def check_last_resort(self, what: str, events: int) -> None:
        """Check a command that may have a reservation of its own, or be part of a clean-up."""
        self._check(what, shares.CLEAN_UP, events, 0)

    def has_room_for_signals(self, share: float) -> bool:
        """Whether the run has received at most ``share`` of the signals that it may."""
        return self._run.signals_received <= self.limits.signals * share

    def check_payload(self, size: int, what: str) -> None:
        """Raise ``LimitError`` if the library could not send a payload of ``size`` bytes."""
        if size > self.max_payload:
            raise LimitError(
                f"{what} would take {size:,} bytes, and a payload may have {self.max_payload:,} "
                "before the codec: keep the data in a store and pass its key",
                limit="payload_bytes",
            )

    def check_arguments(self, size: int, what: str) -> None:
        """Check one of temporalio's own calls, which is refused only where the server would."""
        if size > self.limits.payload_bytes:
            raise LimitError(
                f"the arguments of {what} take {size:,} bytes, and the server accepts "
                f"{self.limits.payload_bytes:,}: keep the data in a store and pass its key, or "
                "raise Limits.payload_bytes if your codec makes it smaller",
                limit="payload_bytes",
            )

    def check_outgoing(self, values: Iterable[object], what: str) -> None:
        """Check values that end a run or an update, which temporalio sends without our help.

        With a codec their final size is unknown, and a wrong refusal would lose a finished result.
        """
        if not self._run.used or self._run.settings.transforms_payloads:
            return
        size = payload_size(values)
        if size > self.limits.payload_bytes and ReplayGate.LIMITS.is_open():
            raise LimitError(
                f"{what} would take {size:,} bytes, and the server accepts "
                f"{self.limits.payload_bytes:,}: keep the data in a store and pass its key",
                limit="payload_bytes",
            ) from None

    def admit(self, what: str, *, events: int = 0, size: int = 0) -> None:
        """Accept new work, or refuse it with ``LimitError`` and call ``begin_clean_up``."""
        if not self.has_room(shares.NEW_WORK, events=events, size=size):
            self.begin_clean_up()
            self.check_room(what, shares.NEW_WORK, events=events, size=size)

    def begin_clean_up(self) -> None:
        """Note a refusal. If the history is nearly full, let its clean-up use the reserve."""
        if not workflow.unsafe.is_read_only():
            self._access = ReserveAccess(not self.has_room(shares.AMPLE_ROOM), ever_refused=True)

    @property
    def reserve_access(self) -> ReserveAccess:
        """What applies to a step that is asked for now, even if it has to wait its turn."""
        return self._access

    def admit_step(self, what: str, access: ReserveAccess, *, events: int, size: int = 0) -> None:
        """``admit`` for an activity or a timer, which may be a step of a clean-up."""
        if self.has_room(shares.NEW_WORK, events=events, size=size):
            if self._access.cleaning_up and self.has_room(shares.AMPLE_ROOM, events=events):
                # The room that was short has come back, so keep the reserve for the next refusal.
                self._access = self._access._replace(cleaning_up=False)
        elif access.cleaning_up or (access.ever_refused and not ReplayGate.LIMITS.is_open()):
            self.check_room(what, shares.CLEAN_UP, events=events, size=size)
        else:
            self._access = ReserveAccess(cleaning_up=True, ever_refused=True)
            self.check_room(what, shares.NEW_WORK, events=events, size=size)

    def _check(self, what: str, share: float, events: int, size: int) -> None:
        if limit := self._limit_passed(share, events, size):
            name, most = limit
            raise LimitError(
                f"{what} could take the history of workflow {self._run.info.workflow_id!r} past "
                f"its limit of {most:,} {name.removeprefix('history_')}: spread the work over "
                "child workflows, use for_each, or continue as new",
                limit=name,
            )

    def _limit_passed(self, share: float, events: int, size: int) -> tuple[str, int] | None:
        """Give the name and value of the limit whose ``share`` this much more would pass."""
        info, limits = self._run.info, self.limits
        if info.get_current_history_length() + events > limits.history_events * share:
            return "history_events", limits.history_events
        size += info.get_current_history_size() + self._pacing.bytes_in_this_task
        if size > limits.history_bytes * share:
            return "history_bytes", limits.history_bytes
        return None


def payload_size(values: Iterable[object]) -> int:
    """Give the size that ``values`` will have as payloads of the current workflow."""
    payloads = workflow.payload_converter().to_payloads([*values])
    return sum(payload.ByteSize() for payload in payloads)
