"""The progress of fan-outs as text for people to read."""

from temporal_threads.cli.lock_text import one_line, table
from temporal_threads.fanout.progress import Progress

_STATES = {
    (): "running",
    ("operator",): "paused",
    ("thread",): "thread paused",
    ("operator", "thread"): "paused, thread paused",
}


def status_text(fan_outs: list[Progress]) -> str:
    """Return what ``fan-out status`` prints."""
    header = ["NAME", "STATE", "DONE", "FAILED", "RETRYING", "RUNNING", "CONCURRENCY", "RATE"]
    rows = [
        [
            each.name,
            _STATES[each.paused_by],
            done_text(each),
            *map(_count, (each.failed, each.retrying, each.running, each.concurrency)),
            rate_text(each),
            each.workflow_id,
        ]
        for each in fan_outs
    ]
    return table([*header, "WORKFLOW"], rows)


def outcome_text(action: str, fan_outs: list[Progress]) -> str:
    """Return a line for each fan-out that has carried a command out."""
    return "\n".join(
        one_line(f"{action} {each.name} in workflow {each.workflow_id}: {_outcome(each)}")
        for each in fan_outs
    )


def done_text(progress: Progress) -> str:
    """Give the number of items that have ended, and the total if it is known."""
    return f"{progress.done:,}" + ("" if progress.total is None else f"/{progress.total:,}")


def rate_text(progress: Progress) -> str:
    return f"{progress.rate:,.0f}/s" if progress.rate >= 10 else f"{progress.rate:.2g}/s"


def _outcome(progress: Progress) -> str:
    text = (
        f"{done_text(progress)} done, {_count(progress.running)} running, "
        f"concurrency {_count(progress.concurrency)}"
    )
    if "operator" in progress.paused_by:
        text += ". It starts no items until `fan-out resume`"
    if "thread" in progress.paused_by:
        text += ". Its thread is paused, which holds it too: see `tree`"
    return text


def _count(count: int | None) -> str:
    return "" if count is None else f"{count:,}"
