"""The ``temporal-threads`` command. Each subcommand is a module, listed in ``app``."""

from temporal_threads.cli.app import main

__all__ = ["main"]
