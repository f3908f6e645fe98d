"""Seeing the processes that code starts with the ``subprocess`` module.

Python has no hook that gives the process. But all of that module goes through ``Popen.__init__``,
which can be wrapped. For code with no listener, nothing changes.
"""

from __future__ import annotations

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, TypeAlias

PopenListener: TypeAlias = "Callable[[subprocess.Popen[Any]], None]"

_LISTENERS: ContextVar[tuple[PopenListener, ...]] = ContextVar("popen_listeners", default=())
_MARK = "_temporal_threads_listens"


def listen_to_popen(listener: PopenListener) -> None:
    """Call ``listener`` with each process that code with this context starts, on any thread."""
    popen: Any = subprocess.Popen
    if not hasattr(popen, _MARK):
        popen.__init__ = _telling_listeners(popen.__init__)
        setattr(popen, _MARK, True)
    _LISTENERS.set((*_LISTENERS.get(), listener))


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
