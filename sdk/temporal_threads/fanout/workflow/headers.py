"""The headers that a fan-out's workflow puts on its activities, and on its own next run."""

from __future__ import annotations

from dataclasses import replace

from temporalio.api.common.v1 import Payload
from temporalio.worker import ContinueAsNewInput, StartActivityInput

from temporal_threads.fanout import values
from temporal_threads.fanout.names import ROLE_HEADER
from temporal_threads.proto.fanout_pb2 import Job, Role
from temporal_threads.runtime import wire
from temporal_threads.runtime.continuation import Participant
from temporal_threads.runtime.run import Run
from temporal_threads.threads.current import headers_naming


class RoleHeaders:
    """The headers for each of a fan-out's activity types. In any other workflow there are none."""

    def __init__(self, run: Run) -> None:
        self._by_activity: dict[str, dict[str, Payload]] = {}

    def describe(self, job: Job, sizes: values.Sizes, allowance: int) -> None:
        """Work out the headers for the activities of ``job``."""
        work = Role(kind=Role.BATCH if job.batched else Role.ITEM)
        if job.keep_results:
            work.value_bytes, work.allowance = sizes.value, allowance
        roles = {
            job.loader.activity: Role(kind=Role.LOADER, value_bytes=sizes.value),
            job.work.activity: work,
        }
        # To an item, the current thread is the one that called the fan-out.
        caller = headers_naming(job.caller_path, job.caller_name)
        for name, role in roles.items():
            self._by_activity[name] = {**caller, ROLE_HEADER: wire.encode(role).payload}

    def add_to(self, input: StartActivityInput) -> StartActivityInput:
        """An activity that one of the user's interceptors starts here gets no headers."""
        headers = self._by_activity.get(input.activity)
        return replace(input, headers={**input.headers, **headers}) if headers else input


class KeepHeaders(Participant):
    """Gives the next run this run's headers, which make it the same thread with the same leases."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_request(self, request: ContinueAsNewInput) -> ContinueAsNewInput:
        return replace(request, headers={**self._run.info.headers, **request.headers})
