"""The command line, but its first look at a queue finds only the first request of a group."""

from temporal_threads.cli import main
from temporal_threads.cli.process import locked_command

status_of = locked_command.status_of


def cut_short_once(reading):
    if reading.state.waiters:
        del reading.state.waiters[1:]
        locked_command.status_of = status_of
    return status_of(reading)


if __name__ == "__main__":
    locked_command.status_of = cut_short_once
    main()
