"""The report of ``temporal-threads replay``, as text or as JSON."""

from collections import Counter
from typing import Literal, TypedDict

import typer

from temporal_threads.cli import output
from temporal_threads.cli.errors import CommandError


class ReplayVerdict(TypedDict, total=False):
    """What became of one history. This is also its form in the JSON report."""

    file: str
    workflow_id: str | None
    run_id: str | None
    workflow_type: str
    status: Literal["ok", "skipped", "diverged", "unknown", "unreadable"]
    event_id: int
    event: str
    reason: str
    traceback: str


class ReplayReport:
    """Collects the verdicts, and decides the command's exit status.

    Text is printed as each verdict arrives, because a query may match many runs. JSON is printed
    once, by ``finish``.
    """

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._verdicts: list[ReplayVerdict] = []

    def add(self, name: str, verdict: ReplayVerdict) -> None:
        self._verdicts.append(verdict)
        status, reason = verdict["status"], " ".join(verdict.get("reason", "").splitlines())
        if self._as_json:
            return
        if status == "unreadable":
            output.error(f"cannot read {name}: {reason}")
            return
        if "traceback" in verdict:
            output.note(verdict["traceback"].rstrip())
        if status == "diverged":
            reason = f"at event {verdict['event_id']}, {verdict['event']}: {reason}"
        # Newlines are escaped so that a file name or a workflow ID cannot forge another verdict.
        output.answer(f"{status:<8} {name}{reason and ': '}{reason}".replace("\n", "\\n"))

    def finish(self) -> None:
        """Print the totals. Raise unless some history was replayed and none has failed."""
        counts = Counter(verdict["status"] for verdict in self._verdicts)
        total = counts.total()
        failed = total - counts["ok"] - counts["skipped"]
        if self._as_json:
            output.answer_json(
                {"ok": bool(counts["ok"] and not failed), "histories": self._verdicts}
            )
        if not total:
            raise CommandError("no run matches the query, so nothing was checked")
        if not failed and not counts["ok"]:
            raise CommandError("no history has a completed workflow task, so nothing was checked")
        if total > 1:
            output.note(", ".join(f"{count:,} {status}" for status, count in counts.items()))
        if failed:
            raise typer.Exit(1)
