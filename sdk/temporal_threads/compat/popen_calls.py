"""Seeing the processes that code starts with the ``subprocess`` module, and those that it signals.

Python has no hook for either. But all of that module goes through ``Popen.__init__`` and a few
other methods, which can be wrapped. For code with no listener, nothing changes.
"""

from __future__ import annotations

import asyncio
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeAlias

PopenListener: TypeAlias = "Callable[[subprocess.Popen[Any]], None]"

_LISTENERS: ContextVar[tuple[PopenListener, ...]] = ContextVar("popen_listeners", default=())
_MARK = "_temporal_threads_listens"

_SIGNAL_LISTENER: ContextVar[Callable[[int], None] | None] = ContextVar(
    "signal_listener", default=None
)


def listen_to_popen(listener: PopenListener) -> None:
    """Call ``listener`` with each process that code with this context starts, on any thread."""
    popen: Any = subprocess.Popen
    if not hasattr(popen, _MARK):
        popen.__init__ = _telling_listeners(popen.__init__)
        setattr(popen, _MARK, True)
    _LISTENERS.set((*_LISTENERS.get(), listener))


def listen_to_signals(listener: Callable[[int], None]) -> None:
    """Call ``listener`` with a subprocess's ID just before code with this context signals it."""
    for owner, name in (
        (subprocess.Popen, "send_signal"),  # On POSIX, its kill and terminate call this.
        (asyncio.subprocess.Process, "send_signal"),
        (asyncio.subprocess.Process, "terminate"),
        (asyncio.subprocess.Process, "kill"),
    ):
        if not hasattr(method := getattr(owner, name), _MARK):
            setattr(owner, name, _announcing_signals(method))
    _SIGNAL_LISTENER.set(listener)


@contextmanager
def popen_unheard() -> Iterator[None]:
    """Tell no listener of the processes that this block starts."""
    token = _LISTENERS.set(())
    try:
        yield
    finally:
        _LISTENERS.reset(token)


def _telling_listeners(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def init(process: subprocess.Popen[Any], *args: Any, **kwargs: Any) -> None:
        original(process, *args, **kwargs)
        for listener in _LISTENERS.get():
            listener(process)

    return init


def _announcing_signals(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def send(process: Any, *args: Any, **kwargs: Any) -> None:
        try:
            # The ID of a process that has been collected may be another's by now.
            if (listener := _SIGNAL_LISTENER.get()) and process.returncode is None:
                listener(process.pid)
        finally:
            # temporalio can raise a sync activity's cancel inside the listener.
            original(process, *args, **kwargs)

    setattr(send, _MARK, True)
    return send
