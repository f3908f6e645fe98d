"""Who a lock's requests and leases belong to."""

from __future__ import annotations

from dataclasses import dataclass

from temporal_threads.locks.protocol import VERSION
from temporal_threads.locks.protocol.terms import version_of_request
from temporal_threads.proto.locks_pb2 import Extend, Release, Report, Request
from temporal_threads.runtime.run import Run


@dataclass(frozen=True)
class Holder:
    """The workflow run in whose name a lock is asked for, held and released.

    A lock knows a request by its ID and its holder's run ID together, and ends the lease when that
    run closes. Every message that names the holder is made here. A lease that is carried over
    continue-as-new stays in the name of the run that asked for it.
    """

    workflow_id: str
    run_id: str

    @classmethod
    def of(cls, run: Run) -> Holder:
        """Give the holder of the requests that ``run`` makes.

        A reset makes a new run, which replays the old run's requests under its own run ID. The
        lock has no such requests, so the new run can neither extend nor release the old leases.
        """
        return cls(run.info.workflow_id, run.info.run_id)

    @classmethod
    def of_carried(cls, run: Run, request: Request) -> Holder:
        """Give the holder of a request that ``run`` has inherited.

        A run that a reset made inherits it too, but must no more be able to release it than any
        other lease of the old run.
        """
        was_reset = run.info.run_id != run.info.original_execution_run_id
        return cls.of(run) if was_reset else cls(run.info.workflow_id, request.run_id)

    def request_message(self, terms: Request) -> Request:
        """Make a request on these terms. The caller has yet to give it an ID."""
        message = Request(version=version_of_request(terms), run_id=self.run_id)
        message.MergeFrom(terms)
        return message

    def extend_message(self, request_id: str, deadline_ms: int) -> Extend:
        return Extend(version=VERSION, id=request_id, run_id=self.run_id, deadline_ms=deadline_ms)

    def report_message(self, request_id: str, *, stopped: bool) -> Report:
        """Make a report of running work, which needs no renewal, or else its withdrawal."""
        return Report(
            version=VERSION,
            id=request_id,
            run_id=self.run_id,
            reporter="holder",
            what="work that the holder's workflow has cancelled, and is waiting for",
            stopped=stopped,
        )

    def release_message(self, request_id: str, *, work_may_be_running: bool = False) -> Release:
        return Release(
            version=VERSION, id=request_id, run_id=self.run_id, unquiet=work_may_be_running
        )
