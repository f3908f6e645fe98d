"""Replaying histories, and finding the first event at which the code diverges from one."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Self, Unpack

from temporalio.api.enums.v1 import EventType
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client, WorkflowHistory
from temporalio.plugin import SimplePlugin
from temporalio.worker import (
    Interceptor,
    Plugin,
    Replayer,
    ReplayerConfig,
    WorkerConfig,
    WorkflowReplayResult,
)

from temporal_threads import compat
from temporal_threads.client import events
from temporal_threads.compat import error_texts, task_logs

_LIBRARY_PACKAGES = ("temporalio", "temporal_threads")


class ReplayerOptions(ReplayerConfig, total=False):
    """The keyword arguments of temporalio's ``Replayer``."""

    plugins: Sequence[Plugin]


def replayer_options(client: Client, worker: WorkerConfig) -> ReplayerOptions:
    """Return the options for a replayer that runs workflows as this worker on ``client`` would.

    The client's options are those from before its plugins changed them, because the replayer gets
    the same plugins and they will change its options too.
    """
    config = client.config()
    # A worker starts from the client's finished converter, which a client-only plugin may have set.
    converter = SimplePlugin("converter", data_converter=client.data_converter)
    plugins = [*config["plugins"], converter, *worker.get("plugins", ())]
    interceptors = [*config["interceptors"], *worker.get("interceptors", ())]
    options = ReplayerOptions(
        workflows=worker.get("workflows", ()),
        namespace=config["namespace"],
        data_converter=config["data_converter"],
        header_codec_behavior=config["header_codec_behavior"],
        plugins=[each for each in plugins if isinstance(each, Plugin)],
        interceptors=[each for each in interceptors if isinstance(each, Interceptor)],
    )
    for runner in ("workflow_runner", "unsandboxed_workflow_runner"):
        if runner in worker:
            options[runner] = worker[runner]
    if "workflow_failure_exception_types" in worker:
        options["workflow_failure_exception_types"] = worker["workflow_failure_exception_types"]
    if "debug_mode" in worker:
        options["debug_mode"] = worker["debug_mode"]
    return options


@dataclass(frozen=True)
class Divergence:
    """The first event of a history that the code does not reproduce, and the reason."""

    history: WorkflowHistory
    """The history that was replayed."""
    event: HistoryEvent
    """The event. If the code raised, this is the end of that workflow task."""
    reason: str
    """What went wrong, in words."""
    error: BaseException | None
    """The exception that the code raised. It is None if the code only sent other commands."""

    def __str__(self) -> str:
        return f"at event {self.event.event_id}, {events.describe(self.event)}: {self.reason}"


class ReplayFailed(AssertionError):
    """The code does not reproduce a history that the test made."""

    def __init__(self, divergences: Sequence[Divergence]) -> None:
        super().__init__(
            "\n".join(
                f"workflow {each.history.workflow_id!r} ({events.workflow_type(each.history)}) "
                f"does not replay {each}"
                for each in divergences
            )
        )
        self.divergences = list(divergences)
        """One entry for each history that does not replay."""


def has_progress(history: WorkflowHistory) -> bool:
    """Return whether a workflow task has completed. If none has, there is nothing to replay."""
    return bool(events.through_last_completed_task(history))


class ReplayChecker:
    """A running replayer, which checks any number of histories, one at a time.

    Make one with ``open``. A history's workflow type selects only among the classes that the
    replayer was given and those that its plugins add.
    """

    def __init__(
        self,
        workflows: Sequence[type],
        feed: _HistoryFeed,
        results: AsyncIterator[WorkflowReplayResult],
    ) -> None:
        self._types = set(map(compat.workflow_type, workflows))
        self._feed = feed
        self._results = results

    @classmethod
    @asynccontextmanager
    async def open(cls, **options: Unpack[ReplayerOptions]) -> AsyncIterator[Self]:
        """Run a ``Replayer`` with these options during the block."""
        feed = _HistoryFeed()
        with ThreadPoolExecutor(2) as executor, task_logs.owned_by(feed):
            options.setdefault("workflow_task_executor", executor)
            replayer = Replayer(**options)
            async with replayer.workflow_replay_iterator(feed) as results:
                yield cls(replayer.config(active_config=True)["workflows"], feed, results)

    def knows(self, workflow_type: str) -> bool:
        """Return whether the replayer has a class for this type, or a dynamic workflow."""
        return workflow_type in self._types or None in self._types

    async def divergence(self, history: WorkflowHistory) -> Divergence | None:
        """Replay ``history``. Return None if the code reproduces every completed workflow task."""
        completed = events.through_last_completed_task(history)
        if not completed or not (error := await self._failure(history.workflow_id, completed)):
            return None
        # Few of the core's messages name an event, so bisect for the shortest prefix that fails.
        good, bad = _events_before_first_completed_task(completed), len(completed)
        while bad - good > 1:
            middle = (good + bad) // 2
            if found := await self._failure(history.workflow_id, completed[:middle]):
                bad, error = middle, found
            else:
                good = middle
        return _divergence(history, completed[bad - 1], error)

    async def _failure(
        self, workflow_id: str, prefix: Sequence[HistoryEvent]
    ) -> BaseException | None:
        """Replay ``prefix``. If it fails, return the code's own exception, or else the core's."""
        history = self._feed.next = WorkflowHistory(workflow_id, prefix)
        run_id = history.run_id
        raised: list[BaseException] = []
        with task_logs.listening(
            self._feed,
            lambda run: run.run_id == run_id and run.in_replayer,
            raised.append,
            mute=True,
        ):
            result = await anext(self._results)
        return result.replay_failure and next(iter(raised), result.replay_failure)


def _divergence(history: WorkflowHistory, event: HistoryEvent, error: BaseException) -> Divergence:
    if (reason := error_texts.replay_mismatch_reason(error)) is not None:
        return Divergence(history, event, reason, None)
    return Divergence(history, event, f"{type(error).__name__}: {error}", _from_user_frame(error))


def _from_user_frame(error: BaseException) -> BaseException:
    """Drop the many interceptor frames that come before the user's first frame in the traceback."""
    at = error.__traceback__
    while at and str(at.tb_frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARY_PACKAGES:
        at = at.tb_next
    return error.with_traceback(at) if at else error


def _events_before_first_completed_task(prefix: Sequence[HistoryEvent]) -> int:
    """Count them. A replayer that is given no more events runs no code, and may never answer."""
    types = [event.event_type for event in prefix]
    return types.index(EventType.EVENT_TYPE_WORKFLOW_TASK_COMPLETED)


class _HistoryFeed(AsyncIterator[WorkflowHistory]):
    """The endless input of a replayer, which yields whichever history ``next`` was last set to.

    It lets the result of one replay decide which history the same replayer gets next.
    """

    next: WorkflowHistory

    async def __anext__(self) -> WorkflowHistory:
        return self.next
