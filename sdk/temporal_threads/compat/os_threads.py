"""Threads of the operating system, even in a process that gevent has monkey-patched.

There, ``threading`` makes greenlets. Those share their thread's one running event loop, so a second
loop cannot run on one, and neither can a workflow.
"""

from __future__ import annotations

import _thread
import inspect
import threading
from _queue import SimpleQueue
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import BuiltinImporter
from importlib.util import module_from_spec
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def start_thread(run: Callable[[], object], name: str) -> None:
    """Call ``run`` on a new thread, which does not keep the process from exiting."""
    if _is_patched():
        _unpatched_thread_module().start_new_thread(run, ())
    else:
        threading.Thread(target=run, name=name, daemon=True).start()


def executor(name: str) -> ThreadPoolExecutor:
    """Make an executor for workflow tasks. The caller has to shut it down."""
    if _is_patched():
        return _OneThreadExecutor(name)
    # This is temporalio's own default. Threads are made only as they are needed.
    return ThreadPoolExecutor(500, name)


def pool_size(pool: Executor) -> int | None:
    """Give how many calls an executor runs at once, if it is one of Python's own kinds."""
    return getattr(pool, "_max_workers", None)


def before_exit(run: Callable[[], object]) -> None:
    """Call ``run`` when the process exits, while executors still work, as they do not in atexit."""
    # This fails if the process is exiting already, as when only other threads are left.
    with suppress(RuntimeError):
        threading._register_atexit(run)  # type: ignore[attr-defined]


def _is_patched() -> bool:
    return not inspect.isbuiltin(_thread.start_new_thread)


@cache
def _unpatched_thread_module() -> Any:
    """Patching replaces the functions of the imported module, and a new copy has its own."""
    spec = BuiltinImporter.find_spec("_thread")
    assert spec is not None
    module = module_from_spec(spec)
    BuiltinImporter.exec_module(module)
    return module


class _OneThreadExecutor(ThreadPoolExecutor):
    """Runs calls one after another on a thread that ``start_thread`` has made."""

    def __init__(self, name: str) -> None:
        super().__init__(1)
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        start_thread(self._serve, name)

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(fn, *args, **kwargs)))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        for future, call in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:
                    future.set_exception(error)
