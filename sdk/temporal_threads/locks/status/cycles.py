"""Deadlocks as people read them."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from temporalio.client import Client

from temporal_threads.client.lookup import plain_client
from temporal_threads.locks.protocol.waits import family_of_proxy
from temporal_threads.locks.status.callers import CallerReader
from temporal_threads.locks.status.survey import Asker, Survey
from temporal_threads.locks.table.config import TableConfig
from temporal_threads.locks.table.deadlocks import Wait, victim_of
from temporal_threads.runtime.text import clip
from temporal_threads.runtime.tuning import Tuning

_MOST_LEASES_NAMED = 3
_MOST_LINES = 20
_LONGEST_NAME = 200
_DEFAULT_TUNING = Tuning()


@dataclass(frozen=True)
class CycleWait:
    """One request of a deadlock."""

    caller: str
    """Who made the request, in words."""
    workflow_id: str
    """The workflow that made it. For a script or an activity, that is its proxy."""
    lock_id: str
    """The workflow ID of the lock that it waits for."""
    holds: tuple[str, ...]
    """The locks in the cycle that stay held until the request is granted."""

    def __str__(self) -> str:
        if not self.holds:
            return f"{self.caller} waits for {self.lock_id}, ahead of others"
        more = len(self.holds) - _MOST_LEASES_NAMED
        held = ", ".join(self.holds[:_MOST_LEASES_NAMED]) + (f" and {more:,} more" * (more > 0))
        return f"{self.caller} waits for {self.lock_id} while holding {held}"


@dataclass(frozen=True)
class Cycle:
    """Requests that wait for one another. The first is the one that gets ``DeadlockError``."""

    waits: tuple[CycleWait, ...]
    """The requests, each followed by one that is in its way."""

    def lines(self) -> list[str]:
        """Give a sentence for each request, or for the first of very many."""
        more = len(self.waits) - _MOST_LINES
        return [*map(str, self.waits[:_MOST_LINES]), *[f"and {more:,} more"] * (more > 0)]

    def __str__(self) -> str:
        return "; ".join(self.lines())


async def find_cycle(
    client: Client, lock_id: str, *, tuning: Tuning = _DEFAULT_TUNING
) -> Cycle | None:
    """Give a deadlock that the waiters of a lock are in or behind, if one stands now.

    This changes nothing. A lock or a caller whose worker does not answer is taken to be in none.
    """
    with closing(CallerReader(plain_client(client), tuning.status_answer_seconds)) as reader:
        survey = Survey(reader, TableConfig.of(tuning))
        cycles = await survey.cycles([lock_id])
    cycles.sort(key=lambda cycle: all(wait.lock_id != lock_id for wait in cycle))
    return describe_cycle(survey, cycles[0]) if cycles else None


def describe_cycle(survey: Survey, cycle: Sequence[Wait]) -> Cycle:
    """Begin at the victim, and go from each wait to one that is in its way."""
    in_order = [victim_of(cycle)]
    others = [wait for wait in cycle if wait not in in_order]
    while others:
        last = in_order[-1]
        holders = survey.locks[last.lock_id].holders
        ahead = (w for w in others if w.lock_id == last.lock_id and not w.blocks)
        holding = (w for w in others if not w.blocks.isdisjoint(holders))
        in_order.append(next(ahead, None) or next(holding, others[0]))
        others.remove(in_order[-1])
    in_cycle = {lease for wait in cycle for lease in survey.locks[wait.lock_id].holders}
    return Cycle(
        tuple(
            CycleWait(
                _in_words(survey.askers[wait.key], wait),
                wait.tickets[0].workflow_id,
                wait.lock_id,
                tuple(sorted({lease.lock_id for lease in wait.blocks & in_cycle})),
            )
            for wait in in_order
        )
    )


def _in_words(asker: Asker, wait: Wait) -> str:
    caller = asker.caller
    if not family_of_proxy(caller.workflow_id):
        thread = f"thread {clip(asker.said.thread)} of " * (asker.said.thread not in ("", "0"))
        return f"{thread}workflow {caller.workflow_id[:_LONGEST_NAME]}"
    if caller.said.activity_id:
        workflow_id = caller.said.parent_workflow_id[:_LONGEST_NAME]
        return f"activity {clip(caller.said.activity_id)} of workflow {workflow_id}"
    return f"process {wait.tickets[0].request.holder}"
