"""Which tasks await which, as read from the insides of asyncio and of a workflow's event loop.

Nothing here changes a task, and nothing that it finds may decide a workflow's commands: the answers
can differ between versions of Python. A wait that is not recognised counts as one that will end.
"""

from __future__ import annotations

import asyncio
import gc
import inspect
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    ModuleType,
)
from typing import Any, NamedTuple

from temporalio import workflow

from temporal_threads.compat.coroutines import suspended_at

Future = asyncio.Future[Any]
Task = asyncio.Task[Any]

_WAITS = (asyncio.wait.__code__, workflow.wait.__code__)
_EXECUTES = {
    getattr(workflow, name).__code__
    for name in dir(workflow)
    if name.startswith(("execute_activity", "execute_local_activity", "execute_child_workflow"))
}
_COROUTINES = (CoroutineType, GeneratorType, AsyncGeneratorType)
_NOT_DATA = (type, ModuleType, CodeType, FrameType, asyncio.Future, asyncio.AbstractEventLoop)
_LIBRARIES = ("temporal_threads.", "temporalio.")
_CONTAINERS = ("temporal_threads.channels.", "temporal_threads.locks.lease_group")
# This reaches an item of a list that is an attribute of an attribute of a local variable.
_DEEPEST_REFERENCE = 6
_MOST_OBJECTS = 200_000


class Awaited(NamedTuple):
    """What one task or future is waiting for."""

    needed: Collection[Future] = ()
    """It cannot go on before each of these has ended."""
    raced: Collection[Future] = ()
    """It may go on without these, and may then cancel them."""

    @classmethod
    def first_of(cls, futures: Collection[Future]) -> Awaited:
        return cls(raced=futures) if len(futures) > 1 else cls(futures)


class AwaitGraph:
    """The waits of one event loop's tasks, at a moment when none of them is running."""

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        self._awaited: dict[Future, Awaited] = {}

    def needed_by(self, future: Future) -> set[Future]:
        """Give ``future``, and all that has to end before it can.

        A task that has set a timeout needs nothing, and is left out with all that it awaits. A
        timeout or a race in code that awaits ``future`` makes no difference.
        """

        def untimed(futures: Iterable[Future]) -> list[Future]:
            return [each for each in futures if each not in self._timed]

        return _closure(untimed([future]), lambda each: untimed(self._awaited_by(each).needed))

    def may_be_cancelled(self, future: Future) -> bool:
        """Say whether a timeout or a race covers ``future``, or anything that awaits it."""
        return future in self._cancellable

    def executed_by(self, task: Task) -> Future | None:
        """Give the activity or child that ``task`` started and now awaits by one single call."""
        link, code = self._coroutine_of(task), None
        while link is not None:
            frame, link = suspended_at(link)
            code = frame.f_code if frame else code
        return task._fut_waiter if code in _EXECUTES else None  # type: ignore[attr-defined]

    def tasks_that_refer_to(
        self, targets: Collection[object], ignored: Collection[Task] = ()
    ) -> dict[int, set[Task] | None]:
        """Give, by ``id``, the tasks whose variables lead to each of ``targets``.

        None means that any code might reach it, or that there is too much data to tell.
        """
        search = _ReferenceSearch(targets)
        found: dict[int, set[Task]] = {id(target): set() for target in targets}
        # A handler that has yet to start can reach the workflow's object, and its own closure.
        everyones = search.reached_from(getattr(self._loop, "_object", None))
        for handlers in ("_signals", "_updates"):
            for definition in getattr(self._loop, handlers, {}).values():
                everyones |= search.reached_from(definition.fn)
        for task in self.tasks:
            if task not in ignored:
                for target in search.reached_from(task.get_coro()):
                    found[target].add(task)
        everyones |= search.in_globals()
        return {key: None if key in everyones or search.gave_up else found[key] for key in found}

    # A subclass that knows of more ways to wait and to cancel extends these four.

    def _coroutine_of(self, task: Task) -> object:
        return task.get_coro()

    def _wait_in(self, frame: FrameType) -> Awaited | None:
        """Give what a task awaits, if ``frame`` is that of a function which tells."""
        code = frame.f_code
        if code in _WAITS:
            names = frame.f_locals
            pending = [each for each in names["fs"] if not each.done()]
            if names["timeout"] is not None:
                return Awaited(raced=pending)
            is_race = names["return_when"] == asyncio.FIRST_COMPLETED
            return Awaited.first_of(pending) if is_race else Awaited(pending)
        if code is asyncio.wait_for.__code__:
            names = frame.f_locals
            if names["timeout"] is not None and asyncio.isfuture(names["fut"]):
                return Awaited(raced=[names["fut"]])
        elif code is asyncio.TaskGroup.__aexit__.__code__:
            return Awaited(list(frame.f_locals["self"]._tasks))
        elif code.co_name == "_wait_for_one":
            return self._wait_in_as_completed(frame.f_locals)
        return None

    def _wait_in_as_completed(self, names: dict[str, Any]) -> Awaited | None:
        # From Python 3.13, asyncio keeps the state in an object. Otherwise it is in a closure.
        if hasattr(iterator := names.get("self"), "_todo"):
            state = {name.lstrip("_"): value for name, value in vars(iterator).items()}
        else:
            state = self._as_completed_states.get(id(names.get("done")), {})
        if "todo" not in state:
            return None
        pending = [each for each in state["todo"] if not each.done()]
        return Awaited(raced=pending) if state.get("timeout_handle") else Awaited.first_of(pending)

    @cached_property
    def _as_completed_states(self) -> dict[int, dict[str, Any]]:
        """The variables of each ``as_completed`` that has a task left, by the ID of its queue."""
        callbacks = {
            each for task in self.tasks for each in _callbacks_of(task) if _is_completion(each)
        }
        states = (dict(inspect.getclosurevars(each).nonlocals) for each in callbacks)
        return {id(state["done"]): state for state in states if "done" in state}

    def _cancelled_by(self, timer_owner: object) -> Iterable[Future]:
        """Give the tasks that a timer will cancel, from the object whose method it calls."""
        if type(timer_owner).__module__.startswith(_LIBRARIES[0]):
            return ()
        # The names are those of ``asyncio.timeout`` and of anyio's cancel scopes.
        known = (getattr(timer_owner, name, None) for name in ("_task", "_host_task"))
        return [each for each in (timer_owner, *known) if isinstance(each, asyncio.Task)]

    def _with_dependants(self, cancelled: Collection[Future]) -> Iterable[Future]:
        """Give ``cancelled``, and whatever else ends with them although they do not await it."""
        return cancelled

    @cached_property
    def tasks(self) -> list[Task]:
        """The loop's tasks that have not ended."""
        # A workflow's loop lists its own tasks, which spares a look at those of every other run.
        tasks = getattr(self._loop, "_tasks", None) or asyncio.all_tasks(self._loop)
        return [task for task in tasks if not task.done()]

    @cached_property
    def _timed(self) -> set[Future]:
        return {task for owner in self._timer_owners() for task in self._cancelled_by(owner)}

    @cached_property
    def _cancellable(self) -> set[Future]:
        raced = [each for task in self.tasks for each in self._awaited_by(task).raced]
        return _closure(
            self._with_dependants([*self._timed, *raced]),
            lambda each: self._with_dependants(self._awaited_by(each).needed),
        )

    def _timer_owners(self) -> Iterator[object]:
        loop = self._loop
        if hasattr(loop, "_pending_timers") or hasattr(loop, "_scheduled"):
            is_stock = hasattr(loop, "_scheduled")
            for timer in loop._scheduled if is_stock else loop._pending_timers.values():
                yield getattr(timer._callback, "__self__", None)
            return
        # Another loop, such as uvloop, hides its timers. A coroutine keeps its open blocks.
        for task in self.tasks:
            link: object = task.get_coro()
            while link is not None:
                for held in gc.get_referents(link):
                    if isinstance(block := getattr(held, "__self__", held), asyncio.Timeout):
                        yield block
                _, link = suspended_at(link)

    def _awaited_by(self, future: Future) -> Awaited:
        if future not in self._awaited:
            self._awaited[future] = self._read(future)
        return self._awaited[future]

    def _read(self, future: Any) -> Awaited:
        if not isinstance(future, asyncio.Task):
            return Awaited(getattr(future, "_children", None) or _shielded_by(future))
        link = self._coroutine_of(future)
        while link is not None:
            frame, link = suspended_at(link)
            if frame is not None and (awaited := self._wait_in(frame)) is not None:
                return awaited
        waiter = future._fut_waiter  # type: ignore[attr-defined]
        return Awaited([] if waiter is None else [waiter])


def _closure(start: Iterable[Future], next_to: Callable[[Future], Iterable[Future]]) -> set[Future]:
    found: set[Future] = set()
    stack = list(start)
    while stack:
        if (future := stack.pop()) not in found and not future.done():
            found.add(future)
            stack += next_to(future)
    return found


def _callbacks_of(future: Any) -> list[Any]:
    return [callback for callback, _ in getattr(future, "_callbacks", None) or ()]


def _is_completion(callback: object) -> bool:
    return getattr(callback, "__qualname__", "") == "as_completed.<locals>._on_completion"


def _shielded_by(future: Future) -> list[Future]:
    for callback in _callbacks_of(future):
        if getattr(callback, "__qualname__", "") == "shield.<locals>._outer_done_callback":
            cell = callback.__closure__[callback.__code__.co_freevars.index("inner")]
            return [cell.cell_contents]
    return []


class _ReferenceSearch:
    """Looks through the user's data, but not through code or the state of libraries."""

    def __init__(self, targets: Collection[object]) -> None:
        self._targets = set(map(id, targets))
        self._globals: dict[int, dict[str, object]] = {}
        self._objects = 0

    @property
    def gave_up(self) -> bool:
        return self._objects > _MOST_OBJECTS

    def reached_from(self, root: object) -> set[int]:
        seen: set[int] = set()
        level = [root]
        for _ in range(_DEEPEST_REFERENCE + 1):
            deeper: list[object] = []
            while level and not self.gave_up:
                if id(each := level.pop()) not in seen and gc.is_tracked(each):
                    seen.add(id(each))
                    self._objects += 1
                    for held in self._held_by(each):
                        (level if type(held) in _COROUTINES else deeper).append(held)
            level = deeper
        return seen & self._targets

    def in_globals(self) -> set[int]:
        """Give the targets that are global variables of the code that was met."""
        values = (value for names in self._globals.values() for value in list(names.values()))
        return self._targets.intersection(map(id, values))

    def _held_by(self, holder: object) -> Iterable[object]:
        kind = type(holder)
        if kind is FunctionType:
            assert isinstance(holder, FunctionType)
            self._globals[id(holder.__globals__)] = holder.__globals__
            return [*(holder.__closure__ or ()), *(holder.__defaults__ or ())]
        module = str(kind.__module__)
        is_state = module.startswith(_LIBRARIES) and not module.startswith(_CONTAINERS)
        if is_state or issubclass(kind, _NOT_DATA):
            return ()
        if kind in _COROUTINES and (frame := suspended_at(holder)[0]) is not None:
            # A coroutine also refers to its globals, which are not its own variables.
            return [each for each in gc.get_referents(holder) if each is not frame.f_globals]
        return gc.get_referents(holder)


def main_task(loop: asyncio.AbstractEventLoop) -> Task | None:
    """Give the task at whose end ``asyncio.run`` stops ``loop``."""
    for task in asyncio.all_tasks(loop):
        names = (getattr(callback, "__qualname__", "") for callback in _callbacks_of(task))
        if any("run_until_complete" in name for name in names):
            return task
    return None


def count_tasks(workflow_loop: Any) -> int:
    return len(workflow_loop._tasks)


def activity_id_of(future: Any) -> str:
    """Give the ID of the activity whose handle ``future`` is, or else ""."""
    if not isinstance(future, workflow.ActivityHandle):
        return ""
    handle: Any = future
    return str(handle._input.activity_id or handle._seq)


def after_workflow_code(loop: Any, callback: Callable[[bool], None]) -> None:
    """Call ``callback`` whenever a workflow's code has run as far as it can, but not at eviction.

    It is told whether that was a replay. It runs outside the loop, and so can send no command.
    """
    inner = loop._run_once

    def run_once(**options: Any) -> None:
        inner(**options)
        if not loop._deleting:
            callback(loop._is_replaying)

    loop._run_once = run_once
