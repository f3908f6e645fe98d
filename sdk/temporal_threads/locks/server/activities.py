"""The local activities through which a lock's workflow reads from the server."""

from __future__ import annotations

import asyncio

from temporalio import activity
from temporalio.common import RawValue

from temporal_threads.locks import protocol
from temporal_threads.locks.recovery import copied_signals, inherited_state
from temporal_threads.locks.server.holding_runs import open_holder
from temporal_threads.locks.table import custody
from temporal_threads.locks.table.config import TableConfig, host_limits
from temporal_threads.proto.locks_pb2 import Holders, Start, Ticket
from temporal_threads.runtime import wire
from temporal_threads.runtime.settings import Settings

RECOVER_ACTIVITY = "temporal-threads.recover-lock"
PROBE_ACTIVITY = "temporal-threads.find-closed-holders"

_CONCURRENT_PROBES = 16


class LockActivities:
    """Recovery and probes, for a host with these settings."""

    def __init__(self, settings: Settings) -> None:
        self._config = TableConfig.of(settings.tuning).within_payload(settings.limits.payload_bytes)
        self._limits = host_limits(settings.limits)

    @activity.defn(name=RECOVER_ACTIVITY)
    async def recover(self, sent: RawValue) -> RawValue:
        """Return a ``Start`` with the table that the calling run inherits from earlier runs."""
        info = activity.info()
        assert info.workflow_id and info.workflow_run_id
        run = activity.client(), info.workflow_id, info.workflow_run_id
        start = protocol.decode(sent, Start)
        state = await inherited_state(*run, start, self._config)
        found = Start(version=state.version, state=state, limits=self._limits)
        if start.was_reset:
            found.copied_signals = await copied_signals(*run)
        return protocol.encode(found)

    @activity.defn(name=PROBE_ACTIVITY)
    async def find_closed_holders(self, sent: RawValue) -> RawValue:
        """Of the given ``Holders``, return the tokens of those whose runs have closed.

        For a carried lease, the lock is sent a signal instead. A waiter is given by its place.
        """
        closed, slots = Holders(), asyncio.Semaphore(_CONCURRENT_PROBES)
        client, info = activity.client(), activity.info()

        async def probe(holder: Ticket) -> None:
            async with slots:
                if await open_holder(client, custody.holding_run(holder)):
                    return
                if not holder.token:
                    closed.holders.add(place=holder.place)
                elif holder.request.carry:
                    message = custody.closed_message(holder.token, holder.custody.number)
                    name, args = protocol.signal_for(message)
                    await client.get_workflow_handle(info.workflow_id or "").signal(name, args=args)
                else:
                    closed.holders.add(token=holder.token)

        await asyncio.gather(*map(probe, wire.decode(sent, Holders).holders))
        return protocol.encode(closed)
