"""Telling the user's code from the machinery round it."""

from __future__ import annotations

import traceback
from collections.abc import Sequence
from pathlib import PureWindowsPath
from types import FrameType

from temporal_threads.proto.observe_pb2 import Source

_MACHINERY = frozenset({"temporal_threads", "temporalio", "asyncio", "contextlib"})

_STACK_LINES = 3

Line = tuple[str, int, str]
"""A file, a line number and a function."""
Stack = tuple[Line, ...]


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY


def line_of(frame: FrameType, number: int | None = None) -> Line:
    return frame.f_code.co_filename, number or frame.f_lineno or 0, frame.f_code.co_name


def innermost(lines: Sequence[Line]) -> Stack:
    """A helper's line alone would be the same for every thread that calls it."""
    return tuple(lines[: -_STACK_LINES - 1 : -1])


def raised_at(error: BaseException) -> Stack:
    frames = traceback.walk_tb(error.__traceback__)
    return innermost([line_of(frame, number) for frame, number in frames if is_users(frame)])


def source(line: Line) -> Source:
    return Source(file=clip(line[0][-300:], 300), line=line[1], function=clip(line[2]))


def location(at: Source) -> str:
    # This splits at either kind of slash, and the worker may run on another system.
    return f"{PureWindowsPath(at.file).name}:{at.line} in {at.function}"


def clip(text: str, most: int = 100) -> str:
    """Bounded, and without the lone surrogates that protobuf refuses."""
    text = text if len(text) <= most else text[: most - 1] + "…"
    return text if text.isascii() else text.encode(errors="replace").decode()
