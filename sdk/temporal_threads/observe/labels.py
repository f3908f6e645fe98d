"""The text that Temporal's Web UI shows for threads and locks.

The Web UI reads summaries and details as Markdown, so names in them have to be escaped.
"""

from __future__ import annotations

import json
import re

from temporal_threads.errors import ThreadInfo
from temporal_threads.runtime.text import clip

HOUSEKEEPING = "temporal-threads"
"""The summary of each timer that the library starts for its own purposes."""
LAST_SECOND = 253_402_300_799
"""The latest Unix time that a ``datetime`` can hold."""

# The server's default limit is 400 bytes, but it applies after the codec, which may add bytes.
_SUMMARY_BYTES = 200
_PLAIN = re.compile(r"[A-Za-z0-9]+([ _-][A-Za-z0-9]+)*")
_LABEL = re.compile(r"thread (\d+(?:\.\d+)*) \((?:(`+) ?(.*?) ?\2|([^`()]*))\)(?:: (.*))?", re.S)


def literal(text: str, most: int) -> str:
    """Return Markdown that shows ``text`` as it is, clipped to ``most`` characters.

    Anything but plain words goes in a code span, because backslashes would not stop a URL from
    becoming a link.
    """
    text = clip(text, most)
    if _PLAIN.fullmatch(text):
        return text
    if not text.isprintable() or not text:
        text = "".join(c if c.isprintable() else "\ufffd" for c in text) or " "
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def summary(thread: ThreadInfo, own: str | None) -> str:
    """Return the summary for a command: the thread's label, then the user's ``own`` summary.

    The label comes first so that the user's Markdown cannot affect it. If both do not fit, the
    user's summary is returned unchanged.
    """
    for width in (30, 15, 8):
        label = f"thread {clip(thread.path, 60)} ({literal(thread.name, width)})"
        if _fits(label):
            break
    if not own:
        return label
    both = f"{label}: {own}"
    return both if _fits(both) else own


def _fits(text: str) -> bool:
    # The size is that of the default converter's JSON, in which a character takes up to 12 bytes.
    return len(json.dumps(text)) <= _SUMMARY_BYTES


def timer(seconds: float) -> str:
    """Describe a timer by its length, such as ``timer of 5 min``."""
    for unit, length in (("d", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"timer of {seconds / length:.4g} {unit}"
    return f"timer of {seconds:.4g} s"


def read_summary(text: str) -> tuple[ThreadInfo | None, str]:
    """Split a summary into the thread that its label names, if any, and the user's own part."""
    if match := _LABEL.fullmatch(text):
        return ThreadInfo.at(match[1], match[3] or match[4] or ""), match[5] or ""
    return None, text
