"""Sending messages to an entity, and checking what it has counted against what it acknowledged."""

import asyncio
from collections import Counter, defaultdict
from datetime import timedelta
from itertools import count, pairwise

from temporalio.client import (
    WorkflowUpdateFailedError,
    WorkflowUpdateRPCTimeoutOrCancelledError,
)
from temporalio.service import RPCError

from tests.faults.entity import CHANNEL, Entity

SIGNAL, UPDATE, SLOW_UPDATE, POST = "signal", "update", "slow update", "signal channel"
_ROUTES = {SIGNAL: 4, UPDATE: 2, SLOW_UPDATE: 1, POST: 3}
_MEAN_PAUSE_SECONDS = 0.3
_CALL_TIMEOUT = timedelta(seconds=20)
# The server fails an accepted update itself if the run closes first.
_REFUSALS = ("ContinuingAsNew", "AcceptedUpdateCompletedWorkflow")


class Ledger:
    """The messages that were sent to one entity, and what was wrong with its counts of them."""

    def __init__(self, name):
        self.name = name
        self.sent = set()
        self.acknowledged = defaultdict(list)
        """In the order of sending, for each stream: one sender's handlers, or its channel."""
        self.violations = []

    def check(self, counted, *, final):
        """Until the ``final`` count, a message is missed only once a later one has been counted."""
        times = Counter(counted)
        found = [f"{message} counts {n} times" for message, n in times.items() if n > 1]
        found += [f"{message} was never sent" for message in times if message not in self.sent]
        for messages in self.acknowledged.values():
            places = {message: place for place, message in enumerate(messages)}
            seen = [places[message] for message in times if message in places]
            due = messages if final else messages[: max(seen, default=0)]
            found += [f"the acknowledged {each} is lost" for each in due if each not in times]
            found += [
                f"{messages[first]} counts before {messages[second]}"
                for first, second in pairwise(seen)
                if first > second
            ]
        self.violations = self.violations or [f"{self.name}: {each}" for each in found]


async def send_messages(client, ledger, sender, random, outcomes, is_over):
    """Send one message after another, each once, and count them by route in ``outcomes``.

    ``client`` must not retry. The server recognises a repeated call only within one run, so a
    retry could count twice through no fault of the library.
    """
    entity = client.get_workflow_handle(ledger.name)
    for number in count():
        await asyncio.sleep(random.expovariate(1 / _MEAN_PAUSE_SECONDS))
        if is_over():
            return
        [route] = random.choices(list(_ROUTES), _ROUTES.values())
        message = f"{route} {sender}.{number}"
        ledger.sent.add(message)
        try:
            counted = await _send(entity, route, message)
        except WorkflowUpdateFailedError as failure:
            if getattr(failure.cause, "type", None) not in _REFUSALS:
                ledger.violations.append(f"{ledger.name}: {message} failed: {failure.cause!r}")
            outcomes["refused"] += 1
        except (RPCError, WorkflowUpdateRPCTimeoutOrCancelledError):
            if asyncio.current_task().cancelling():
                # temporalio turns the cancel of an update's caller into the second of these.
                raise asyncio.CancelledError from None
            outcomes["failed"] += 1
        else:
            # Nothing orders a channel's messages among those of handlers.
            ledger.acknowledged[sender, route == POST].append(message)
            outcomes[route] += 1
            if counted is not None:
                ledger.check(counted, final=False)


def _send(entity, route, message):
    if route in (SIGNAL, POST):
        signal = Entity.tell if route == SIGNAL else CHANNEL
        return entity.signal(signal, message, rpc_timeout=_CALL_TIMEOUT)
    delay = 0.2 if route == SLOW_UPDATE else 0
    return entity.execute_update(Entity.ask, args=[message, delay], rpc_timeout=_CALL_TIMEOUT)
