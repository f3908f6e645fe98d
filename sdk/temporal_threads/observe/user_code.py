"""Finding the lines of the user's own code in a stack, and formatting them."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from pathlib import PureWindowsPath
from types import FrameType

from temporal_threads.proto.observe_pb2 import Source
from temporal_threads.runtime.text import clip

_LIBRARY_PACKAGES = frozenset({"temporal_threads", "temporalio", "asyncio", "contextlib"})

_STACK_LINES = 3

Line = tuple[str, int, str]
"""A file, a line number and a function."""
Stack = tuple[Line, ...]
"""The last few lines of a call stack, innermost first."""


def is_user_frame(frame: FrameType) -> bool:
    """Return whether ``frame`` runs the user's code, and not that of this library or below it."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARY_PACKAGES


def line_of(frame: FrameType, number: int | None = None) -> Line:
    return frame.f_code.co_filename, number or frame.f_lineno or 0, frame.f_code.co_name


def innermost(lines: Sequence[Line]) -> Stack:
    """Keep the last few of ``lines``, innermost first.

    One line would not be enough, because a helper's line is the same in every thread that calls it.
    """
    return tuple(lines[: -_STACK_LINES - 1 : -1])


def raised_at(error: BaseException) -> Stack:
    """Return the lines of the user's code at which ``error`` was raised."""
    frames = traceback.walk_tb(error.__traceback__)
    return innermost([line_of(frame, number) for frame, number in frames if is_user_frame(frame)])


def source(line: Line) -> Source:
    """Convert a line to its protobuf message, with a bound on its size."""
    return Source(file=clip(line[0][-300:], 300), line=line[1], function=clip(line[2]))


def location(at: Source) -> str:
    """Format a line as ``file.py:12 in function``."""
    # The worker may run on another operating system, and a Windows path splits at either slash.
    return f"{PureWindowsPath(at.file).name}:{at.line} in {at.function}"
