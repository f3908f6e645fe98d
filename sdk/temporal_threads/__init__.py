"""Structured threads, channels, fan-outs and distributed locks for Temporal workflows."""

from temporal_threads.channels.cases import Selected
from temporal_threads.channels.channel import Channel
from temporal_threads.channels.select import select, select_nowait
from temporal_threads.channels.signal_channel import signal_channel
from temporal_threads.channels.wait_group import WaitGroup
from temporal_threads.control.client import CommandOutcome, FailedThread, ThreadControl
from temporal_threads.control.fan_outs import FanOutControl
from temporal_threads.errors import (
    ChannelClosedError,
    DeadlockError,
    FanOutError,
    ItemFailedError,
    LimitError,
    LockError,
    LockLostError,
    LockTimeoutError,
    ThreadCommandError,
    ThreadFailedError,
    ThreadInfo,
    ThreadsError,
    VariableScopeError,
    WouldBlockError,
)
from temporal_threads.fanout.activity.per_item import per_batch, per_item
from temporal_threads.fanout.api.for_each import for_each
from temporal_threads.fanout.api.map_reduce import map_reduce
from temporal_threads.fanout.api.parallel_map import parallel_map
from temporal_threads.fanout.api.parallel_stream import parallel_stream
from temporal_threads.fanout.caller.stream import ItemResult, ResultStream
from temporal_threads.fanout.paging import Page, Paged, paged
from temporal_threads.fanout.progress import Progress, fan_out_progress
from temporal_threads.fanout.report import FailedItem, ItemFailure, Report
from temporal_threads.fanout.shards import Shard, run_sharded
from temporal_threads.locks.api.lock_all import lock_all
from temporal_threads.locks.api.mutex import Mutex
from temporal_threads.locks.api.pool import ResourcePool
from temporal_threads.locks.api.rate_limit import RateLimit
from temporal_threads.locks.api.semaphore import Semaphore
from temporal_threads.locks.lease import Lease
from temporal_threads.locks.lease_group import LeaseGroup
from temporal_threads.locks.protocol import ACQUIRE_LOCK_SIGNAL_NAME, REQUEST_LOCK_SIGNAL_NAME
from temporal_threads.locks.status.results import (
    DrainStatus,
    HolderStatus,
    LockStatus,
    MemberStatus,
    RateStatus,
    WaiterStatus,
)
from temporal_threads.locks.tokens import Tokens
from temporal_threads.runtime.settings import Limits
from temporal_threads.threads.block import scope
from temporal_threads.threads.child.placement import ChildWorkflow, thread
from temporal_threads.threads.continuing import continue_as_new
from temporal_threads.threads.current import current_thread
from temporal_threads.threads.interrupts import on_interrupt
from temporal_threads.threads.rescue import rescue
from temporal_threads.threads.spawn import go, spawn, spawn_each
from temporal_threads.threads.thread import Thread, ThreadStatus
from temporal_threads.threads.waits import all_settled, wait_all, wait_any, wait_first
from temporal_threads.variables.variable import Variable
from temporal_threads.worker.plugin import ThreadsPlugin

__version__ = "0.1.0.dev0"
"""The version of the library."""

__all__ = [
    "ACQUIRE_LOCK_SIGNAL_NAME",
    "REQUEST_LOCK_SIGNAL_NAME",
    "Channel",
    "ChannelClosedError",
    "ChildWorkflow",
    "CommandOutcome",
    "DeadlockError",
    "DrainStatus",
    "FailedItem",
    "FailedThread",
    "FanOutControl",
    "FanOutError",
    "HolderStatus",
    "ItemFailedError",
    "ItemFailure",
    "ItemResult",
    "Lease",
    "LeaseGroup",
    "LimitError",
    "Limits",
    "LockError",
    "LockLostError",
    "LockStatus",
    "LockTimeoutError",
    "MemberStatus",
    "Mutex",
    "Page",
    "Paged",
    "Progress",
    "RateLimit",
    "RateStatus",
    "Report",
    "ResourcePool",
    "ResultStream",
    "Selected",
    "Semaphore",
    "Shard",
    "Thread",
    "ThreadCommandError",
    "ThreadControl",
    "ThreadFailedError",
    "ThreadInfo",
    "ThreadStatus",
    "ThreadsError",
    "ThreadsPlugin",
    "Tokens",
    "Variable",
    "VariableScopeError",
    "WaitGroup",
    "WaiterStatus",
    "WouldBlockError",
    "all_settled",
    "continue_as_new",
    "current_thread",
    "fan_out_progress",
    "for_each",
    "go",
    "lock_all",
    "map_reduce",
    "on_interrupt",
    "paged",
    "parallel_map",
    "parallel_stream",
    "per_batch",
    "per_item",
    "rescue",
    "run_sharded",
    "scope",
    "select",
    "select_nowait",
    "signal_channel",
    "spawn",
    "spawn_each",
    "thread",
    "wait_all",
    "wait_any",
    "wait_first",
]
