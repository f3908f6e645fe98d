"""The signal and the query of operators' commands. control.proto defines their contents."""

import re

from temporal_threads.proto.control_pb2 import ThreadCommand
from temporal_threads.runtime.signals import ValueSignal

COMMAND = ValueSignal("temporal-threads.command", ThreadCommand)
CONTROL_QUERY = "temporal-threads.control"

_PATH = re.compile(r"0(\.[1-9][0-9]{0,17})*")


def is_path(text: str) -> bool:
    """Whether ``text`` has the form of a thread's path, such as ``0.2.1``."""
    return _PATH.fullmatch(text) is not None
