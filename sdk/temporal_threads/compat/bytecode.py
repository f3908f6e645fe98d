"""What the library reads from CPython's bytecode."""

import dis
import sys
from types import FrameType

_PACKAGE = __name__.partition(".")[0]
_CALLED = (f"{_PACKAGE}.locks.", f"{_PACKAGE}.compat.")
"""The modules that a call passes through. The rest of the library is a caller like any other."""


def caller_discards_result() -> bool:
    """Whether the present call to a lock is a statement of its own, whose value is dropped.

    The answer is False wherever that cannot be told.
    """
    frame: FrameType | None = sys._getframe()
    while frame and str(frame.f_globals.get("__name__")).startswith(_CALLED):
        frame = frame.f_back
    if frame is None:
        return False
    code, at = frame.f_code.co_code, frame.f_lasti
    # Each instruction has two bytes, and may be followed by cache entries of the same size.
    while at > 0 and dis.opname[code[at]] == "CACHE":
        at -= 2
    after = next((op for op in code[at + 2 : at + 64 : 2] if dis.opname[op] != "CACHE"), None)
    is_call = dis.opname[code[at]].startswith("CALL")
    return is_call and after is not None and dis.opname[after] == "POP_TOP"
