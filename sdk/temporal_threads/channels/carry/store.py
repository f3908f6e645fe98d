"""One run's backlogs: reading them from its memo, writing the next run's, and their pages."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Sequence

from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.common import RawValue
from temporalio.exceptions import FailureError
from temporalio.worker import ContinueAsNewInput

from temporal_threads import compat
from temporal_threads.channels.carry import pages
from temporal_threads.channels.carry.backlog import SignalBacklog
from temporal_threads.errors import LimitError
from temporal_threads.proto.threads_pb2 import (
    CarriedBacklogs,
    CarriedSignal,
    PageAddress,
    UnreadSignals,
)
from temporal_threads.runtime import signals, wire
from temporal_threads.runtime.budget import Budget
from temporal_threads.runtime.carry_over import CarryOver
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.gates import ReplayGate
from temporal_threads.runtime.pacing import Pacing
from temporal_threads.runtime.run import Run
from temporal_threads.runtime.waiting import wait_deferring_cancel
from temporal_threads.threads.interrupts import take_unhandled_interrupts
from temporal_threads.threads.tree import LocalTree

MEMO_KEY = "temporal-threads.unread-signals"


class BacklogStore(Participant):
    """Carries a backlog for each signal channel, and one for handlers, to the next run.

    It is the last to settle, as signals may come for as long as anyone waits.
    """

    settles_last = True

    def __init__(self, run: Run) -> None:
        self._run = run
        self.channels: dict[str, SignalBacklog] = {}
        """Every channel that this run or an earlier one has opened has an entry, even if empty."""
        self.handlers = SignalBacklog()
        self._settling = False
        self._inherited = MEMO_KEY in run.info.raw_memo and run.info.continued_run_id is not None

    def load(self) -> None:
        """Take over what the previous run has left, and listen to its pages."""
        pages.PAGE.listen(self._receive_page)
        pages.PAGE_REMINDER.listen(self._receive_reminder)
        if not self._inherited:
            return
        stored = json.loads(self._run.info.raw_memo[MEMO_KEY].data)
        if isinstance(stored, list):
            state = wire.decode(stored[0], CarriedBacklogs)
            self.handlers = SignalBacklog(state.handlers)
            self.channels = {each.name: SignalBacklog(each.segments) for each in state.channels}
            self._run.mark_used()
            return
        for channel in wire.decode(stored, UnreadSignals).channels:
            backlog = self.channels[channel.name] = SignalBacklog()
            backlog.put_back([CarriedSignal(payloads=[each]) for each in channel.payloads])

    def fetch_next_page(self, backlog: SignalBacklog) -> None:
        """Ask for the page that the reader of ``backlog`` has caught up with, if there is one."""
        if not self._settling and (page_id := backlog.page_to_fetch()):
            self._send_fetch(page_id)

    def _send_fetch(self, page_id: str) -> None:
        async def send() -> None:
            try:
                await signals.send(page_id, pages.FETCH_PAGE.of(PageAddress(page_id=page_id)))
            except FailureError:
                if self._knows(page_id):
                    workflow.logger.error(
                        "Workflow %r was ended before it was read, so its signals are lost", page_id
                    )
                    self._fill(page_id, [])

        self._run.part(LocalTree).top.scope.keep_open_until(self._run.spawn_system_task(send()))

    def _receive_page(self, address: PageAddress, page: Payload) -> None:
        if self._knows(address.page_id):
            self._fill(address.page_id, pages.unpack_page(page))

    def _receive_reminder(self, address: PageAddress) -> None:
        if not self._knows(address.page_id):
            self._send_fetch(address.page_id)

    def _backlogs(self) -> list[SignalBacklog]:
        return [self.handlers, *self.channels.values()]

    def _knows(self, page_id: str) -> bool:
        return any(page_id in backlog.page_ids() for backlog in self._backlogs())

    def _fill(self, page_id: str, page: Sequence[CarriedSignal]) -> None:
        for backlog in self._backlogs():
            backlog.fill_page(page_id, page)

    async def settle(self, request: ContinueAsNewInput) -> None:
        """Move signals to page workflows until the rest fits the memo."""
        self._settling = True
        self._keep_unhandled_interrupts()
        if not (self.channels or self.handlers or self._inherited):
            return
        run, most = self._run, self._run.part(Budget).max_payload
        while True:
            # temporalio hands signals over a step late, so let it catch up.
            await wait_deferring_cancel(run, run.spawn_system_task(compat.loop_idle()))
            self._keep_unhandled_interrupts()
            run.part(CarryOver).set_entry(MEMO_KEY, self._encode())
            if (size := run.part(CarryOver).memo_size(request)) <= most:
                return
            at_hand = sum(len(backlog.signals_at_hand()) for backlog in self._backlogs())
            if not at_hand or not ReplayGate.CONTINUE_AS_NEW.is_open():
                raise LimitError(
                    f"cannot continue as new: the memo, with {at_hand:,} unread signals, takes "
                    f"{size:,} bytes, and {most:,} can be carried",
                    limit="payload_bytes",
                ) from None
            await wait_deferring_cancel(run, run.spawn_system_task(self._start_pages(most // 2)))

    def _keep_unhandled_interrupts(self) -> None:
        """A thread stops listening as it ends, and listens again in the next run."""
        unhandled = take_unhandled_interrupts(self._run)
        if unhandled and ReplayGate.CONTINUED_THREADS.is_open():
            for name, value in unhandled:
                self.handlers.append(CarriedSignal(name=name, payloads=[value.SerializeToString()]))

    async def _start_pages(self, page_bytes: int) -> None:
        """Pages are small enough that the unread rest of one fits the next memo."""
        owner_id = self._run.info.workflow_id

        def new_id() -> str:
            return f"temporal-threads.signal-page:{workflow.uuid4()}"

        new = {}
        for backlog in self._backlogs():
            new.update(backlog.move_to_pages(page_bytes, new_id))
        # A page stays open, so one that had to wait for another's end would wait for ever.
        most = self._run.settings.limits.pending
        if len(new) + self._run.part(Pacing).children.pending > most:
            raise LimitError(
                f"cannot continue as new: the unread signals need {len(new):,} child workflows to "
                f"keep them, and a run may have {most:,}: receive more of them first",
                limit="pending",
            )
        starts = [
            workflow.start_child_workflow(
                pages.WORKFLOW_TYPE,
                args=[
                    wire.encode(PageAddress(page_id=page_id, owner_id=owner_id)),
                    RawValue(pages.pack_page(page)),
                ],
                id=page_id,
                parent_close_policy=workflow.ParentClosePolicy.ABANDON,
            )
            for page_id, page in new.items()
        ]
        await asyncio.gather(*starts)

    def _encode(self) -> RawValue:
        if not self.handlers and not any(each.page_ids() for each in self.channels.values()):
            unread = UnreadSignals()
            for name, backlog in self.channels.items():
                payloads = [signal.payloads[0] for signal in backlog.signals_at_hand()]
                unread.channels.add(name=name, payloads=payloads)
            return wire.encode(unread)
        state = CarriedBacklogs(handlers=self.handlers.segments)
        for name, backlog in self.channels.items():
            state.channels.add(name=name, segments=backlog.segments)
        # A worker that knows only UnreadSignals would drop these in silence. It cannot read a
        # list, so it fails its workflow task instead, and leaves the run to a newer worker.
        payload = wire.encode(state).payload
        payload.data = b"[" + payload.data + b"]"
        return RawValue(payload)
