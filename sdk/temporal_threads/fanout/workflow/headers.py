"""The headers that a fan-out's workflow puts on its activities, and on its own next run."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.worker import ContinueAsNewInput, StartActivityInput

from temporal_threads.fanout.names import ROLE_HEADER
from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.proto.fanout_pb2 import ActivityRole, FanOutJob, Pacing
from temporal_threads.runtime import wire
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.run import Run
from temporal_threads.threads.child.later_runs import numbering_headers
from temporal_threads.threads.current import headers_naming
from temporal_threads.threads.tree import LocalTree


class RoleHeaders:
    """The headers to add to each of a fan-out's activity types.

    The workflow interceptor consults this in every workflow. Only a fan-out's own workflow calls
    ``configure``, so nothing is added elsewhere.
    """

    def __init__(self, run: Run) -> None:
        self._by_activity: dict[str, dict[str, Payload]] = {}
        self._work = ActivityRole()

    def configure(self, job: FanOutJob, sizes: PayloadSizes, allowance: int) -> None:
        """Work out the headers for the activities of ``job``."""
        work = ActivityRole(kind=ActivityRole.BATCH if job.batched else ActivityRole.ITEM)
        if job.keep_results or job.combines:
            work.value_bytes, work.allowance = sizes.value, allowance
        self._work = work
        roles = {
            job.loader.activity: ActivityRole(kind=ActivityRole.LOADER, value_bytes=sizes.value),
            job.on_failed.activity: ActivityRole(kind=ActivityRole.ON_FAILED),
            job.work.activity: work,
        }
        # In the activities, ``current_thread()`` gives the thread that called the fan-out.
        caller = headers_naming(job.caller_path, job.caller_name)
        for name, role in roles.items():
            self._by_activity[name] = {**caller, ROLE_HEADER: wire.encode_header(role)}

    @contextmanager
    def pacing(self, activity_type: str, pacing: Pacing) -> Iterator[None]:
        """Have the work activity that is started during this block take tokens."""
        headers, role = self._by_activity[activity_type], ActivityRole(pacing=pacing)
        role.MergeFrom(self._work)
        self._by_activity[activity_type] = {**headers, ROLE_HEADER: wire.encode_header(role)}
        try:
            yield
        finally:
            self._by_activity[activity_type] = headers

    def add_to(self, input: StartActivityInput) -> StartActivityInput:
        """Add the headers for the activity's type.

        A user's interceptor may start other activities in this workflow, and those get none.
        """
        headers = self._by_activity.get(input.activity)
        return replace(input, headers={**input.headers, **headers}) if headers else input


class KeepHeaders(Participant):
    """The participant in continue-as-new that passes this run's headers on to the next run.

    The headers make the next run the same thread, under the same leases. Its ``@thread`` items get
    paths that no earlier item has had.
    """

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        top = self._run.part(LocalTree).top
        numbering = numbering_headers(top) if top.spawned else {}
        return replace(request, headers={**self._run.info.headers, **numbering, **request.headers})
