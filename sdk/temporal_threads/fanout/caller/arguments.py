"""The arguments of one call of a fan-out, as the user gave them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

from temporal_threads.fanout.options import OMITTED, ActivityOptions, Omitted
from temporal_threads.fanout.paging import Paged
from temporal_threads.locks.api.rate_limit import RateLimit
from temporal_threads.threads.child.placement import ChildWorkflow


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """Unchecked arguments. Those with a default here are not taken by every kind of fan-out."""

    fn: Callable[..., object] | str
    items: Sequence[object] | Paged[object]
    args: Sequence[object]
    concurrency: int
    batch_size: int | None
    on_failed: Callable[..., object] | str | None
    rate: RateLimit | None
    activity_options: ActivityOptions
    placement: ChildWorkflow | None = None
    tolerated_failures: int | Omitted | None = 0
    result_type: type | None = None
    initial: object = OMITTED

    @classmethod
    def of(cls, parameters: Mapping[str, Any]) -> Self:
        """Gather the ``locals()`` of a public function, which must be only its parameters.

        Each of those functions names all its options, so that ``help`` shows them. This spares it
        from naming them again to pass them on.
        """
        own = dict(parameters)
        if "combine" in (unknown := sorted(own.pop("unknown"))):
            raise TypeError("combine belongs to the function: mark it with @per_item(combine=...)")
        if unknown:
            known = ", ".join(name for name in own if name not in ("fn", "items", "args"))
            raise TypeError(f"a fan-out has no option {unknown[0]!r}: its options are {known}")
        options = {name: own.pop(name) for name in ActivityOptions.__annotations__}
        return cls(activity_options=cast(ActivityOptions, options), **own)
