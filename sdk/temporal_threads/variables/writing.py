"""Changing a variable in its owner's run. Every write, from any workflow, comes through here.

Each function either makes its change, or raises and changes nothing.
"""

from __future__ import annotations

from functools import partial

from temporalio.api.common.v1 import Payload

from temporal_threads.runtime.workload import Workload
from temporal_threads.threads.cells import Cell
from temporal_threads.threads.tree import AnyThread
from temporal_threads.variables import lists
from temporal_threads.variables.carrying import check_room_to_carry, untyped
from temporal_threads.variables.search_attributes import SearchAttributes

_APPEND_COST = 3


def declare(owner: AnyThread, name: str, cell: Cell) -> None:
    """Give ``owner`` a new cell, which takes the place of any that it has carried."""
    _prepare(owner, name, cell, cell.payload)
    if earlier := owner.cells.get(name):
        cell.succeed(earlier)
    owner.cells[name] = cell


def store(writer: AnyThread, name: str, payload: Payload) -> None:
    """Replace the value of the variable that ``writer`` sees under ``name``."""
    owner, cell = _find(writer, name)
    _prepare(owner, name, cell, payload)
    cell.store(payload)


def append(writer: AnyThread, name: str, item: Payload) -> None:
    """Add ``item``, which is a list of one."""
    owner, cell = _find(writer, name)
    # A cell that came from another run has no type until it is declared.
    lists.check_is_list(name, cell.hint or type(untyped(owner.tree, name, cell.payload)))
    join = partial(lists.join, owner.tree, cell.hint)
    if cell.search_attribute is not None:
        _prepare(owner, name, cell, join([cell.payload, item]))
    elif cell.carried:
        check_room_to_carry(owner, name, cell.size + len(item.data))
    owner.run.part(Workload).add(_APPEND_COST)
    cell.append(item, join)


def _prepare(owner: AnyThread, name: str, cell: Cell, payload: Payload) -> None:
    if cell.carried:
        check_room_to_carry(owner, name, payload.ByteSize())
    if cell.search_attribute is not None:
        owner.run.part(SearchAttributes).show(name, cell, payload)


def _find(writer: AnyThread, name: str) -> tuple[AnyThread, Cell]:
    owner = next((each for each in writer.lineage() if name in each.cells), writer.tree.top)
    return owner, owner.cells[name]
