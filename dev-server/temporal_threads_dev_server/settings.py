"""The server's dynamic configuration and environment."""

from collections.abc import Mapping
from types import MappingProxyType

TUNED: Mapping[str, object] = MappingProxyType(
    {
        # At the default of 20, each signal or child start between workflows waits 50 ms.
        "history.transferProcessorMaxPollRPS": 10_000,
        # By default a workflow ID gets one new run a second, continue-as-new included.
        "history.workflowIdReuseMinimalInterval": "0s",
        # The timer queue reads this far ahead (1 s by default), and no new timer fires sooner.
        "history.timerProcessorMaxTimeShift": "10ms",
        "history.timerProcessorMaxPollRPS": 10_000,
        # The server keeps a task queue's metrics for ever, and every test and every
        # `temporal-threads run` has new queues. A long test run would fill the server's heap.
        "metrics.breakdownByTaskQueue": False,
    }
)
"""Settings that suit one machine rather than a shared cluster. They change no limit or outcome."""

TUNED_ENVIRONMENT: Mapping[str, str] = MappingProxyType({"GOGC": "400", "GOMEMLIMIT": "1GiB"})
"""Variables that make Go collect garbage less often while the heap is small.

If the user has set one of them, the user's value is kept.
"""
