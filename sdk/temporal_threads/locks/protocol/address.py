"""How a lock's kind, namespace and resource become the ID of its workflow."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Literal, cast

AddressKind = Literal["mutex", "semaphore", "pool", "rate"]

# Some SQL set-ups of the server cannot store a longer workflow ID.
_MAX_ID_BYTES = 255
# A "#" and a SHA-256 in hexadecimal.
_HASH_SUFFIX_BYTES = 65


@dataclass(frozen=True)
class Address:
    """The name of one lock. Callers that use equal addresses share that lock."""

    kind: AddressKind
    namespace: str
    resource: str

    def __post_init__(self) -> None:
        for name in ("namespace", "resource"):
            if not isinstance(getattr(self, name), str):
                raise TypeError(f"a lock's {name} must be a string, not {getattr(self, name)!r}")

    @property
    def lock_id(self) -> str:
        """The ID of the lock's workflow."""
        return fit(f"{self.kind}:{self.namespace}:{self.resource}")

    @classmethod
    def of(cls, lock_id: str, namespace: str | None) -> Address:
        """Split a workflow ID into an address. A shortened ID gives shortened names.

        Both names may contain colons. Unless the ID has the given ``namespace``, its namespace is
        taken to end at the first colon.
        """
        kind, _, names = lock_id.partition(":")
        if namespace is None or not names.startswith(f"{namespace}:"):
            namespace = names.partition(":")[0]
        return cls(cast(AddressKind, kind), namespace, names[len(namespace) + 1 :])

    def member(self, name: str) -> Address:
        """Give the address of the mutex that guards this pool's member ``name``."""
        return Address("mutex", self.namespace, name)


def is_rate_limit(lock_id: str) -> bool:
    return lock_id.startswith("rate:")


def fit(text: str) -> str:
    """Give ``text`` if it is valid as a workflow ID, or else its start and a hash of all of it."""
    raw = text.encode(errors="surrogatepass")
    storable = raw.decode(errors="ignore").replace("\0", "")
    if len(raw) <= _MAX_ID_BYTES and storable == text:
        return text
    head = storable.encode()[: _MAX_ID_BYTES - _HASH_SUFFIX_BYTES].decode(errors="ignore")
    return f"{head}#{hashlib.sha256(raw).hexdigest()}"
