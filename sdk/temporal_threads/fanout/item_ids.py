"""Making the workflow ID of a ``@thread`` item from a template, such as ``"doc-{item.key}"``.

The IDs are made in the fan-out's workflow, which has none of the user's code and does not know the
type of the items. So a template is text, and it reads the item as it was serialized.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from string import Formatter

from temporalio.api.common.v1 import Payload
from temporalio.converter import PayloadConverter

_FIELD = re.compile(r"index|item(\.\w+|\[[^\]]+\])*")
_STEP = re.compile(r"\.(\w+)|\[([^\]]+)\]")
_MAX_ID_BYTES = 990


def check_template(template: str) -> None:
    """Raise ``ValueError`` unless ``template`` has only the fields that ``item_id`` fills in."""
    try:
        fields = _fields(template)
    except ValueError as error:
        raise ValueError(f"the id {template!r} is not a template: {error}") from None
    for field in fields:
        if not _FIELD.fullmatch(field):
            raise ValueError(
                f"the id {template!r} has the field {{{field}}}: use {{item}}, a part of it such "
                "as {item.key} or {item[0]}, or {index}"
            )


def item_id(template: str, converter: PayloadConverter, item: bytes, index: int) -> str:
    """Give the ID for the serialized ``item``, or raise ``ValueError`` if it cannot have one.

    A template without fields gets ``-1``, ``-2``, ... as in ``spawn_each``.
    """
    try:
        made = _ItemFormatter(converter, item, index).format(template)
    except Exception as error:
        raise ValueError(f"cannot make the id {template!r} for item {index}: {error}") from None
    made = made if _fields(template) else f"{made}-{index + 1}"
    if not 0 < len(made.encode(errors="surrogatepass")) <= _MAX_ID_BYTES:
        raise ValueError(f"the id of item {index} must have 1 to {_MAX_ID_BYTES} bytes")
    return made


def _fields(template: str) -> list[str]:
    return [field for _, field, _, _ in Formatter().parse(template) if field is not None]


class _ItemFormatter(Formatter):
    """Fills in a template. An attribute of the item is a key, once the item is serialized."""

    def __init__(self, converter: PayloadConverter, item: bytes, index: int) -> None:
        self._converter = converter
        self._item = item
        self._index = index

    def get_field(
        self, field_name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> tuple[object, str]:
        if field_name == "index":
            return self._index, field_name
        value = self._converter.from_payload(Payload.FromString(self._item))
        for attribute, key in _STEP.findall(field_name):
            step = attribute or key
            try:
                value = value[int(step) if isinstance(value, list) else step]
            except (LookupError, TypeError, ValueError):
                raise ValueError(f"the item has no {step!r} once it is serialized") from None
        if not isinstance(value, str | int):
            raise ValueError(
                f"{{{field_name}}} is a {type(value).__name__}, and not a string or an integer: "
                "name a part of the item, as in {item.key}"
            )
        return value, field_name
