"""Telling the user's code from the machinery round it."""

from __future__ import annotations

import traceback
from types import FrameType

from temporal_threads.proto.observe_pb2 import Source

_MACHINERY = frozenset({"temporal_threads", "temporalio", "asyncio", "contextlib"})

Line = tuple[str, int, str]
"""A file, a line number and a function."""


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _MACHINERY


def line_of(frame: FrameType, number: int | None = None) -> Line:
    return frame.f_code.co_filename, number or frame.f_lineno or 0, frame.f_code.co_name


def raised_at(error: BaseException) -> Line | None:
    """The innermost line of the user's code that ``error`` passed through."""
    lines = [line_of(f, n) for f, n in traceback.walk_tb(error.__traceback__) if is_users(f)]
    return lines[-1] if lines else None


def source(line: Line | None) -> Source | None:
    return line and Source(file=clip(line[0][-300:], 300), line=line[1], function=clip(line[2]))


def clip(text: str, most: int = 100) -> str:
    """Bounded, and without the lone surrogates that protobuf refuses."""
    text = text if len(text) <= most else text[: most - 1] + "…"
    return text if text.isascii() else text.encode(errors="replace").decode()
