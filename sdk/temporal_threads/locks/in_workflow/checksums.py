"""The checksum of a request's terms, with which the request's ID ends.

Replay has to make the same ID again, on any worker. But protobuf's back ends write a map in
different orders, even when told to be deterministic, so the labels are put in order here.
"""

import zlib
from collections.abc import Sequence

from temporal_threads.proto.locks_pb2 import Request


def checksum(terms: Request) -> str:
    """Give the checksum, with the labels in the order of protobuf's default back end, upb.

    upb sorts names by their bytes, except that "os_version" comes before "os".
    """
    return _checksum(terms, sorted(terms.labels, key=lambda name: name.encode() + b"\xff"))


def pure_python_checksum(terms: Request) -> str:
    """Give the checksum that the first release made when it ran on pure-Python protobuf."""
    return _checksum(terms, sorted(terms.labels))


def _checksum(terms: Request, names: Sequence[str]) -> str:
    parts = [terms]
    if len(names) > 1:
        # A message's bytes are those of its fields, one after another in the order of numbers.
        parts = []
        for field, value in terms.ListFields():
            if field.name == "labels":
                parts += [Request(labels={name: value[name]}) for name in names]
            else:
                parts.append(Request(**{field.name: value}))
    return f"{zlib.crc32(b''.join(part.SerializeToString() for part in parts)):08x}"
