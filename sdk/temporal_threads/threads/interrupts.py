"""Pausing a thread while a signal's handler runs."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, get_type_hints

from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads.runtime.run import Run
from temporal_threads.threads.signals import UNREADABLE, listen, read
from temporal_threads.threads.tree import Node, name_of, open_scope

Handler = Callable[..., Awaitable[object]]


def on_interrupt(
    signal: str, handler: Callable[[Any], Awaitable[object]] | Callable[[], Awaitable[object]]
) -> None:
    """For the rest of the current thread's life, let ``signal`` interrupt it.

    The thread and its descendants pause, ``handler(payload)`` runs as its child thread, and they
    resume. The payload gets the type that the handler's parameter is annotated with. Work in
    flight goes on, and its results wait. Interrupts are handled one at a time, in order, those
    sent before this call included. If the handler fails, so does the thread.

    Send the signal to the thread's ``workflow_id``. It interrupts every thread there that listens
    to it. Calling this again for the same signal replaces the thread's handler.
    """
    if not callable(handler):
        raise TypeError(f"an interrupt's handler must be an async function, not {handler!r}")
    thread = open_scope("listen for an interrupt").thread
    thread.run.part(_Interrupts).add(signal, thread, _Listener(handler))


class _Listener:
    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        parameters = list(inspect.signature(handler).parameters)
        self.takes_payload = bool(parameters)
        function = getattr(handler, "func", handler)
        hints = get_type_hints(function) if inspect.isroutine(function) else {}
        self.hint = hints.get(parameters[0]) if parameters else None


class _Interrupts:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._listeners: dict[str, dict[Node[Any], _Listener]] = {}
        self._early: dict[str, list[Payload]] = {}
        """Signals that came while no thread listened."""
        self._queues: dict[Node[Any], deque[tuple[str, Handler, tuple[Any, ...]]]] = {}
        """For each paused thread, the interrupts still to handle."""

    def add(self, signal: str, thread: Node[Any], listener: _Listener) -> None:
        if signal not in self._listeners:
            listen(signal, partial(self._receive, signal))
            self._listeners[signal] = {}
        listeners = self._listeners[signal]
        if thread not in listeners:
            thread.on_end[lambda: listeners.pop(thread)] = None
        listeners[thread] = listener
        for payload in self._early.pop(signal, ()):
            self._receive(signal, payload)

    def _receive(self, signal: str, payload: Payload) -> None:
        listeners = [
            (thread, listener)
            for thread, listener in self._listeners[signal].items()
            if not thread.stopping and not thread.scope.winding_down
        ]
        if not listeners:
            self._early.setdefault(signal, []).append(payload)
        for thread, listener in listeners:
            args = (read(signal, payload, listener.hint),) if listener.takes_payload else ()
            if args and args[0] is UNREADABLE:
                continue
            self._queues.setdefault(thread, deque()).append((signal, listener.handler, args))
            if thread.interrupter is None:
                self._run.pauses += 1
                self._handle_next(thread)

    def _handle_next(self, thread: Node[Any]) -> None:
        queue = self._queues[thread]
        if queue and not thread.stopping:
            _, handler, args = queue.popleft()
            child: Node[object] = Node(thread.tree, name_of(handler), thread.scope.holds)
            child.critical = True
            child.enter(thread.scope)
            child.on_end[partial(self._handle_next, thread)] = None
            child.start(handler, args)
            thread.interrupter = child
        else:
            for signal, _, _ in self._queues.pop(thread):
                workflow.logger.warning("%s stopped before interrupt %r", thread.info, signal)
            thread.interrupter = None
            self._run.pauses -= 1
        thread.tree.pauses_changed()
