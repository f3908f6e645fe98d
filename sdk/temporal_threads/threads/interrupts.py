"""Pausing a thread while a signal's handler runs."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from functools import partial
from typing import Any

from temporalio import workflow
from temporalio.api.common.v1 import Payload

from temporal_threads.runtime.run import Run
from temporal_threads.threads.lifecycle import check_thread_function, name_of, start_thread
from temporal_threads.threads.tree import AnyThread, ThreadNode, owning_scope
from temporal_threads.threads.user_signals import UNREADABLE, listen, read

Handler = Callable[..., Awaitable[object]]


def on_interrupt(
    signal: str, handler: Callable[[Any], Awaitable[object]] | Callable[[], Awaitable[object]]
) -> None:
    """Let ``signal`` interrupt the current thread, for the rest of that thread's life.

    Each signal pauses the thread and its descendants, runs ``handler`` as a child of the thread,
    and then resumes them. Send the signal to the thread's ``workflow_id``.

    - Handlers run one at a time, in order, and the thread resumes after the last. They wait while
      an ancestor's interrupt or an operator has paused the thread.
    - A signal interrupts every thread of that workflow that listens for it. If none listens, the
      signal waits for the next ``on_interrupt`` of its name, also across continue-as-new.
    - If the handler fails, the thread is cancelled and fails with ``ThreadFailedError``.
    - A thread that has failed or been cancelled is neither paused nor interrupted, so that it can
      clean up. A running handler is cancelled with the thread's other children. The handler cannot
      wait for a thread that it has paused, unless it cancels that thread first.

    During the pause:

    - Activities, timers and lease deadlines go on. A value that the thread had already offered on a
      channel can still be received or buffered.
    - The thread is not given a lock or a channel's value. ``asyncio.Lock`` and ``asyncio.Queue``
      know nothing of pauses, and make no such promise.
    - The thread's plain asyncio tasks keep running until they receive from a channel, select, or
      wait for a lock.
    - Queries are answered, and signal and update handlers run. A handler that has become a thread
      is a child of the entrypoint, and pauses with it.

    Args:
        signal: The signal's name. Calling this again with the same name replaces the thread's
            handler.
        handler: An async function that takes the signal's payload, or takes nothing. The payload is
            decoded as the parameter's annotated type. One that cannot be decoded is logged and
            skipped.

    Raises:
        TypeError: ``handler`` is an activity, or cannot be called with the payload or with nothing.
    """
    if not callable(handler):
        raise TypeError(f"an interrupt's handler must be an async function, not {handler!r}")
    thread = owning_scope("listen for an interrupt").thread
    check_thread_function(handler)
    thread.run.part(_Interrupts).add(signal, thread, _Listener(thread, handler))


def take_unhandled_interrupts(run: Run) -> list[tuple[str, Payload]]:
    """Take the signals that came while no thread listened, each with its name."""
    return run.part(_Interrupts).take_early()


class _Listener:
    """One thread's handler for one signal, and the context in which it was registered."""

    def __init__(self, thread: AnyThread, handler: Handler) -> None:
        self._handler = handler
        self._context = copy_context()
        # A thread that fails gets a new scope for its failure handler, which is not interrupted.
        self._scope = thread.scope
        signature = inspect.signature(handler, eval_str=True)
        first = next(iter(signature.parameters.values()), None)
        self._takes_payload = first is not None and first.kind < first.KEYWORD_ONLY
        self._hint = None if first is None or first.annotation is first.empty else first.annotation
        try:
            signature.bind(*[None] * self._takes_payload)
        except TypeError as error:
            raise TypeError(
                f"interrupt handler {name_of(handler)}() must take the signal's payload or "
                f"nothing: {error}"
            ) from None

    @property
    def listening(self) -> bool:
        return not self._scope.thread.stopping and not self._scope.winding_down

    def arguments(self, signal: str, payload: Payload) -> tuple[Any, ...] | None:
        """Give the handler's arguments, or None if the payload is not what it takes."""
        if not self._takes_payload:
            return ()
        value = read(signal, payload, self._hint)
        return None if value is UNREADABLE else (value,)

    def start(self, args: tuple[Any, ...]) -> ThreadNode[object]:
        thread = self._scope.thread
        child: ThreadNode[object] = ThreadNode(
            thread.tree, name_of(self._handler), self._scope.attachments, critical=True
        )
        child.join_tree(self._scope)
        self._context.run(start_thread, child, self._handler, args)
        return child


class _Interrupts:
    """Routes one run's interrupt signals, and has each thread handle its own one at a time."""

    def __init__(self, run: Run) -> None:
        self._listeners: dict[str, dict[AnyThread, _Listener]] = {}
        self._early: dict[str, list[Payload]] = {}
        """Signals that came while no thread listened."""
        self._queues: dict[AnyThread, deque[tuple[str, _Listener, tuple[Any, ...]]]] = {}
        """For each paused thread, the interrupts still to handle."""

    def add(self, signal: str, thread: AnyThread, listener: _Listener) -> None:
        if signal not in self._listeners:
            listen(signal, partial(self._receive, signal))
            self._listeners[signal] = {}
        listeners = self._listeners[signal]
        if thread not in listeners:
            thread.when_ended(lambda: listeners.pop(thread))
        listeners[thread] = listener
        for payload in self._early.pop(signal, ()):
            self._receive(signal, payload)

    def take_early(self) -> list[tuple[str, Payload]]:
        early, self._early = self._early, {}
        return [(signal, payload) for signal, payloads in early.items() for payload in payloads]

    def _receive(self, signal: str, payload: Payload) -> None:
        listeners = [
            (thread, listener)
            for thread, listener in self._listeners[signal].items()
            if listener.listening
        ]
        if not listeners:
            self._early.setdefault(signal, []).append(payload)
        for thread, listener in listeners:
            if (args := listener.arguments(signal, payload)) is None:
                continue
            self._queues.setdefault(thread, deque()).append((signal, listener, args))
            if thread.interrupter is None:
                self._handle_next(thread)

    def _handle_next(self, thread: AnyThread) -> None:
        queue = self._queues[thread]
        if queue and not thread.stopping:
            _, listener, args = queue.popleft()
            handler = listener.start(args)
            handler.when_ended(partial(self._handle_next, thread))
            thread.set_interrupter(handler)
        else:
            for signal, _, _ in self._queues.pop(thread):
                workflow.logger.warning("%s stopped before interrupt %r", thread.info, signal)
            thread.set_interrupter(None)
