"""Everything that commands print. Text is never interpreted as markup or as terminal escapes."""

import base64
import io
import json
import re
import sys
from datetime import datetime

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message
from rich.console import Console
from rich.text import Text

# This matches control characters other than tab and newline, bidirectional overrides, and lone
# surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_stderr = Console(stderr=True, soft_wrap=True)


def stderr() -> Console:
    """Return the console of ``note``. A live display has to use it, to keep notes above itself."""
    return _stderr


def printable(text: str) -> str:
    """Replace each character that a terminal would act on with an escape that is valid in JSON."""
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def answer(text: str) -> None:
    """Print a command's result. It goes to the real stdout even while ``print`` is redirected."""
    if isinstance(sys.__stdout__, io.TextIOWrapper):
        # The locale's encoding may lack a user's characters, and JSON is UTF-8 by definition.
        sys.__stdout__.reconfigure(encoding="utf-8")
    print(printable(text), file=sys.__stdout__, flush=True)


def answer_json(value: object) -> None:
    """Print ``value`` as one line of JSON."""
    answer(json.dumps(value, ensure_ascii=False, default=_jsonable))


def note(text: str, style: str = "") -> None:
    """Print progress or diagnostics on stderr."""
    _stderr.print(Text(printable(text), style=style))


def error(text: str) -> None:
    """Print an error on stderr, as one line."""
    line = re.sub(r"\s*\n\s*", " ", text.strip())
    _stderr.print(Text.assemble(("error: ", "bold red"), printable(line)))


def _jsonable(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Message):
        return MessageToDict(value)
    return str(value)
