"""``FanOutControl``: pausing, resuming and resizing the fan-outs of a workflow from outside it.

A command is a signal to the fan-out's leader, and the progress query confirms it. A workflow that
has just handed over ignores the signal, so the command is sent again until a leader shows it. That
is safe, because a command sets a value.
"""

from __future__ import annotations

import asyncio

from temporalio.client import Client, WorkflowExecutionDescription
from temporalio.service import RPCError

from temporal_threads.client.lookup import is_missing_workflow, is_running
from temporal_threads.control.runs import CommandedRuns
from temporal_threads.errors import ThreadCommandError
from temporal_threads.fanout.finder import FanOutFinder, FoundFanOut
from temporal_threads.fanout.names import COMMAND_SIGNAL, PROGRESS_QUERY, WORKFLOW_TYPE
from temporal_threads.fanout.progress import Progress, progress_of
from temporal_threads.observe.collect.queries import status_of
from temporal_threads.proto.fanout_pb2 import FanOutCommand, ProgressReply
from temporal_threads.runtime.durations import Duration, seconds

_FIRST_PAUSE_SECONDS = 0.05
_LONGEST_PAUSE_SECONDS = 1.0
_LISTED_NAMES = 10


class FanOutControl:
    """An operator's commands for the fan-outs that run in one workflow and in its descendants.

    Use it outside workflows. Each command returns once every fan-out has carried it out, with their
    progress just afterwards, and is safe to repeat. A fan-out that starts later is not affected.

    A command that is refused or not confirmed raises ``ThreadCommandError``, with one of these
    values as its ``reason``:

    - ``no_workflow``: There is no such workflow.
    - ``closed``: The workflow has closed.
    - ``no_answer``: No worker answered in time, or the workflow's task is failing.
    - ``no_codec``: The client lacks the workflow's codec.
    - ``no_fan_out``: No such fan-out is running.
    - ``ended``: The fan-out ended just as the command came.
    - ``ambiguous``: ``set_concurrency`` found fan-outs of several functions. Pass ``name``.
    - ``too_high``: The concurrency is more than the server's limits allow.
    - ``old_fan_out``: The first release of the library started the fan-out. Pause its thread
      instead.
    - ``unconfirmed``: The command was sent, and may still take effect.

    Args:
        client: A client in the workflow's namespace.
        workflow_id: The ID of your workflow. If it is a fan-out's own ID, and there is no ``name``,
            the commands act on that fan-out alone.
        name: Act only on the fan-outs of this function. Default: on all.
        timeout: How long to wait for each answer from a worker, in seconds or as a ``timedelta``.
    """

    def __init__(
        self, client: Client, workflow_id: str, *, name: str | None = None, timeout: Duration = 10
    ) -> None:
        self._client = client
        self._workflow_id = workflow_id
        self._name = name
        self._timeout = seconds(timeout, "timeout", positive=True)
        self._runs = CommandedRuns(client, workflow_id, None, self._timeout)
        self._finder = FanOutFinder(client, self._ask)

    async def status(self) -> list[Progress]:
        """Give the progress of the fan-outs. The list is empty if the open workflow has none."""
        return [progress_of(each) for each in await self._search() if self._is_named(each)]

    async def pause(self) -> list[Progress]:
        """Have the fan-outs start no more items. Those that are running go on to their end."""
        return await self._command(await self._choose(), FanOutCommand(paused=True))

    async def resume(self) -> list[Progress]:
        """End the fan-outs' pause. A pause of their threads, or an interrupt, still holds them."""
        return await self._command(await self._choose(), FanOutCommand(paused=False))

    async def set_concurrency(self, concurrency: int) -> list[Progress]:
        """Set how many activities, or ``@thread`` items, each fan-out may run at once from now on.

        Lowering it stops nothing that is running. One number seldom suits different work, so the
        command is refused if the fan-outs are of several functions. A number below 1 raises
        ``ValueError``.
        """
        if isinstance(concurrency, bool) or not isinstance(concurrency, int):
            raise TypeError(f"the concurrency must be an integer, not {concurrency!r}")
        if concurrency < 1:
            raise ValueError(
                f"the concurrency must be at least 1, not {concurrency}: to start no items, pause "
                "the fan-out"
            )
        chosen = await self._choose()
        if len({each.reply.name for each in chosen}) > 1:
            raise ThreadCommandError(
                f"workflow {self._workflow_id} has fan-outs of {_names(chosen)}: choose one by its "
                "name (--name on the command line), or by its own workflow ID",
                reason="ambiguous",
            )
        for each in chosen:
            if concurrency > each.reply.max_concurrency:
                raise ThreadCommandError(
                    f"{_title(each)} can have a concurrency of at most "
                    f"{each.reply.max_concurrency:,} within the server's limits, not "
                    f"{concurrency:,}",
                    reason="too_high",
                )
        return await self._command(chosen, FanOutCommand(concurrency=concurrency))

    async def _search(self) -> list[FoundFanOut]:
        """Give the fan-outs that the workflow ID stands for, whatever their names."""
        root = await self._runs.latest(self._workflow_id)
        if root is None:
            raise ThreadCommandError(
                f"namespace {self._client.namespace} has no workflow {self._workflow_id}",
                reason="no_workflow",
            )
        if not is_running(root):
            raise ThreadCommandError(
                f"workflow {root.id} has closed ({status_of(root).replace('_', ' ')}), so it runs "
                "no fan-out",
                reason="closed",
            )
        if root.workflow_type == WORKFLOW_TYPE and self._name is None:
            found = await self._finder.find(root.id)
            return [found] if found else []
        return await self._finder.search(root.id)

    def _is_named(self, fan_out: FoundFanOut) -> bool:
        return self._name in (None, fan_out.reply.name)

    async def _choose(self) -> list[FoundFanOut]:
        """Give the fan-outs that a command is for, or raise unless all of them can take it."""
        found = await self._search()
        chosen = [each for each in found if self._is_named(each)]
        if not chosen:
            which = "" if self._name is None else f" of {self._name}"
            others = f", but only of {_names(found)}" if found else ""
            raise ThreadCommandError(
                f"workflow {self._workflow_id} is running no fan-out{which}{others}",
                reason="no_fan_out",
            )
        for each in chosen:
            if not each.reply.version:
                raise ThreadCommandError(
                    f"{_title(each)} was started by a version of temporal-threads whose fan-outs "
                    "take no commands. To hold it still, pause its thread (`thread pause` on the "
                    "command line)",
                    reason="old_fan_out",
                )
        return chosen

    async def _command(self, chosen: list[FoundFanOut], command: FanOutCommand) -> list[Progress]:
        """Carry a command out in each fan-out, even if it fails in another."""
        outcomes = await asyncio.gather(
            *(self._carry_out(each, command) for each in chosen), return_exceptions=True
        )
        confirmed = [progress_of(each) for each in outcomes if isinstance(each, FoundFanOut)]
        for fan_out, outcome in zip(chosen, outcomes, strict=True):
            if isinstance(outcome, ThreadCommandError | RPCError):
                others = f" ({len(confirmed):,} of {len(chosen):,} have)" if confirmed else ""
                raise ThreadCommandError(
                    f"{_title(fan_out)} has not confirmed the command{others}, as {outcome}. It "
                    "may still take effect, and it is safe to send it again",
                    reason="unconfirmed",
                ) from None
            if isinstance(outcome, BaseException):
                raise outcome
        if not confirmed:
            raise ThreadCommandError(
                f"{_title(chosen[0])} ended just as the command came", reason="ended"
            )
        return confirmed

    async def _carry_out(self, fan_out: FoundFanOut, command: FanOutCommand) -> FoundFanOut | None:
        """Send a command until the leader shows it. Give None if the fan-out ends first."""
        clock = asyncio.get_running_loop().time
        deadline, pause = clock() + self._timeout, 0.0
        while not _shows(fan_out.reply, command):
            if pause and clock() > deadline:
                raise ThreadCommandError(
                    f"none of its workflows has taken it within {self._timeout:g} s",
                    reason="no_answer",
                )
            if not fan_out.reply.handed_over:
                await self._send(fan_out.latest.id, command)
            await asyncio.sleep(pause)
            pause = min(pause * 2 or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
            if (now := await self._finder.find(fan_out.first.id)) is None:
                return None
            fan_out = now
        return fan_out

    async def _send(self, leader_id: str, command: FanOutCommand) -> None:
        envelope = COMMAND_SIGNAL.of(command)
        handle = self._client.get_workflow_handle(leader_id)
        try:
            await handle.signal(envelope.name, args=envelope.args)
        except RPCError as error:
            # If the leader has closed, the next query finds its successor or the fan-out's end.
            if not is_missing_workflow(error):
                raise

    async def _ask(self, run: WorkflowExecutionDescription) -> ProgressReply:
        return await self._runs.query(run, PROGRESS_QUERY, [], ProgressReply)


def _shows(reply: ProgressReply, command: FanOutCommand) -> bool:
    """Whether ``reply`` is a leader's, and has each value that ``command`` sets."""
    return not reply.handed_over and all(
        getattr(reply, field.name) == value for field, value in command.ListFields()
    )


def _title(fan_out: FoundFanOut) -> str:
    return f"the fan-out of {fan_out.reply.name} in workflow {fan_out.first.id}"


def _names(fan_outs: list[FoundFanOut]) -> str:
    names = sorted({each.reply.name for each in fan_outs})
    more = f" and {len(names) - _LISTED_NAMES:,} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(names[:_LISTED_NAMES]) + more
