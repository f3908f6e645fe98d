"""Options that several commands share."""

from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from typing import Annotated, Any

from typer import Context, Option

from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import require_utf8
from temporal_threads.locks.protocol.names import DEFAULT_TASK_QUEUE

NAMESPACE_HELP = "The Temporal namespace. Overrides TEMPORAL_NAMESPACE and the profile."

Address = Annotated[
    str | None,
    Option(
        "--address",
        metavar="HOST:PORT",
        help="The server's address. Overrides TEMPORAL_ADDRESS and the profile.",
    ),
]
Namespace = Annotated[
    str | None,
    Option("--namespace", "-n", metavar="NAME", help=NAMESPACE_HELP),
]
Profile = Annotated[
    str | None,
    Option(
        "--profile",
        metavar="NAME",
        help="A profile in Temporal's configuration file, which can also hold TLS settings "
        "and an API key.",
    ),
]
ClientFactory = Annotated[
    str | None,
    Option(
        "--client",
        metavar="MODULE:FACTORY",
        help="A function that makes the client, for custom converters and codecs.",
    ),
]
LockTaskQueue = Annotated[
    str | None,
    Option(
        "--lock-task-queue",
        metavar="NAME",
        help=f"The task queue of the lock workflows. Default: {DEFAULT_TASK_QUEUE}.",
    ),
]
HostLocks = Annotated[
    bool | None,
    Option(
        "--host-locks/--no-host-locks",
        help="Serve the lock workflows in this process too, or leave them to dedicated lock "
        "hosts. Default: serve them.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


_CONNECTION = {
    "address": Address,
    "namespace": Namespace,
    "profile": Profile,
    "client": ClientFactory,
    "lock_task_queue": LockTaskQueue,
    "host_locks": HostLocks,
}
# These name files, programs or locks. The server takes every other argument only as UTF-8.
_MAY_BE_ANY_BYTES = {
    *("client", "command", "files", "replay", "source", "sources", "target"),
    *("lock_namespace", "name", "reason", "resource", "shared_for"),
}


def connects(**changed: object) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the connection options to a command, which gets them as a ``Connection``.

    That is the command's first argument. Each keyword in ``changed`` replaces one option's
    annotation, or leaves the option out if it is None.
    """
    shared = {name: kind for name, kind in (_CONNECTION | changed).items() if kind is not None}

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run(context: Context, **given: Any) -> None:
            for name, value in given.items():
                if name not in _MAY_BE_ANY_BYTES:
                    for text in value if isinstance(value, list) else [value]:
                        require_utf8(text)
            typed = Connection(**{name: given.pop(name) for name in shared})
            command(typed.with_defaults(context.obj), **given)

        first, *own = signature(command, eval_str=True).parameters.values()
        added = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in shared.items()
        ]
        parameters = [first.replace(name="context", annotation=Context), *own, *added]
        # Typer reads both the signature and the annotations.
        run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
