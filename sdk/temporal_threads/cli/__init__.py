"""The ``temporal-threads`` command. ``app`` lists the subcommands, which are in ``commands``."""

from temporal_threads.cli.app import main

__all__ = ["main"]
