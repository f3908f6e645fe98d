"""What ``append`` needs: knowing a list's type, and joining lists that are payloads."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import get_origin

from temporalio.api.common.v1 import Payload

from temporal_threads.threads.tree import LocalTree


def check_is_list(name: str, hint: object) -> None:
    if (get_origin(hint) or hint) is not list:
        kind = getattr(hint, "__name__", hint)
        raise TypeError(f"append() needs a list, and variable {name!r} holds {kind} values")


def join(tree: LocalTree, hint: type | None, lists: Sequence[Payload]) -> Payload:
    """Make one payload of several lists. It sends no command and counts no work."""
    if all(each.metadata.get("encoding") == b"json/plain" for each in lists):
        # A reader that follows a growing list joins it after every append, so this has to be cheap.
        items = (each.data.strip()[1:-1].strip() for each in lists)
        return Payload(metadata=lists[0].metadata, data=b"[%b]" % b",".join(filter(None, items)))
    converter = tree.run.converter(tree.root_workflow_id)
    return converter.to_payload([*chain(*(converter.from_payload(x, hint or list) for x in lists))])
