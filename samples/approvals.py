"""Departments approve a purchase in parallel, by signal, before a deadline.

The ``amend`` signal interrupts the review to change the amount. If the review fails, its failure
handler gives back the money that was set aside.

    temporal-threads run samples/approvals.py

That simulates the people. To play them yourself, start ``temporal-threads dev``, and then:

    temporal-threads run samples/approvals.py '{"simulate": false}' --id purchase
    temporal workflow signal --workflow-id purchase --name approve-finance --input 1000
    temporal workflow signal --workflow-id purchase --name amend --input 950
    temporal workflow signal --workflow-id purchase --name approve-legal --input 5000
"""

from dataclasses import dataclass, field
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.exceptions import ApplicationError

from temporal_threads import (
    Variable,
    go,
    on_interrupt,
    scope,
    signal_channel,
    spawn,
    spawn_each,
    wait_all,
)

TIMEOUT = timedelta(seconds=30)

RESERVED = Variable("reserved", int)
LOG = Variable("log", list[str])


@dataclass
class Request:
    amount: int = 900
    departments: list[str] = field(default_factory=lambda: ["finance", "legal"])
    deadline_seconds: float = 600
    simulate: bool = True


@activity.defn
async def set_reservation(amount: int) -> None:
    activity.logger.info("The reservation is now $%d", amount)


@activity.defn
async def simulate_people(workflow_id: str) -> None:
    purchase = activity.client().get_workflow_handle(workflow_id)
    await purchase.signal("approve-finance", 1000)
    await purchase.signal("amend", 1200)
    await purchase.signal("approve-legal", 5000)


async def reserve(amount: int) -> None:
    await workflow.execute_activity(set_reservation, amount, start_to_close_timeout=TIMEOUT)
    await RESERVED.set(amount)


async def ask(department: str) -> int:
    """Wait for the most that a department will approve."""
    return await signal_channel(f"approve-{department}", int).receive()


async def amend(amount: int) -> None:
    """The review is paused meanwhile, so it cannot decide on the old amount."""
    await reserve(amount)
    await LOG.add([f"amended to ${amount}"])


async def review(request: Request) -> str:
    RESERVED.declare(0)
    await reserve(request.amount)
    await LOG.add([f"requested ${request.amount}"])
    on_interrupt("amend", amend)

    async with scope(timeout=request.deadline_seconds):
        ceilings = await wait_all(*spawn_each(ask, request.departments))

    amount = await RESERVED.get()
    for department, ceiling in zip(request.departments, ceilings, strict=True):
        if ceiling < amount:
            raise ApplicationError(f"{department} approves only ${ceiling}")
    return f"approved ${amount}"


async def compensate(error: BaseException) -> str:
    """Runs as a child of the failed review, and so still sees its variables."""
    amount = await RESERVED.get()
    await reserve(0)
    await LOG.add([f"released ${amount}"])
    return f"rejected: {'the deadline passed' if isinstance(error, TimeoutError) else error}"


@workflow.defn
class Approvals:
    @workflow.run
    async def run(self, request: Request | None = None) -> str:
        request = request or Request()
        LOG.declare([])
        if request.simulate:
            go(self._simulate)
        verdict = await spawn(review, request, on_failure=compensate)
        return "\n".join([*await LOG.get(), verdict])

    async def _simulate(self) -> None:
        await workflow.execute_activity(
            simulate_people, workflow.info().workflow_id, start_to_close_timeout=TIMEOUT
        )
