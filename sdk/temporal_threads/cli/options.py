"""Options that several commands share."""

from typing import Annotated

from typer import Option

Address = Annotated[
    str | None,
    Option("--address", metavar="HOST:PORT", help="The server. Overrides TEMPORAL_ADDRESS."),
]
Namespace = Annotated[
    str | None,
    Option("--namespace", "-n", metavar="NAME", help="Overrides TEMPORAL_NAMESPACE."),
]
Profile = Annotated[
    str | None,
    Option("--profile", metavar="NAME", help="A profile in Temporal's configuration file."),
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
    Option("--lock-task-queue", metavar="NAME", help="The task queue of the lock workflows."),
]
Json = Annotated[bool, Option("--json", help="Print the report as JSON.")]
