"""The entry point of the ``temporal-threads`` command.

It is outside ``temporal_threads`` because importing that package takes most of a second, in which
Ctrl-C would print a traceback.
"""

import signal


def main() -> None:
    """Import the command line and run it. Until it runs, Ctrl-C simply ends the process."""
    interruptible = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if interruptible:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from temporal_threads import cli

    if interruptible:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    cli.main()
