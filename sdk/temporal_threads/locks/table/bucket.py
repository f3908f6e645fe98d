"""A rate limit's tokens, and its record of the latest grants."""

from __future__ import annotations

import hashlib
from collections import OrderedDict

from temporal_threads.locks.protocol.rates import RESERVE_AHEAD_MS, token_ns
from temporal_threads.locks.table.tickets import TicketKey
from temporal_threads.proto.locks_pb2 import Bucket, Rate, Receipt

RECEIPT_BYTES = 130
"""The most that a receipt takes as JSON."""
LATE_MS = 2_000
"""How late a process may be in asking again. After that, the rate limit takes it to have died."""

# A waiting workflow first repeats its request after 55 s, and that can cross with its grant.
_RECEIPT_MS = 120_000
_NS_PER_MS = 1_000_000


class TokenBucket:
    """A token bucket, kept as the time at which it will be full. All its arithmetic is exact.

    Grants have times that never fall, and each leaves at least zero tokens at its time. That gives
    the promise: in any t seconds, at most burst + rate x t / per tokens are granted and kept.
    """

    def __init__(self, saved: Bucket, max_receipts: int) -> None:
        self.terms = saved.terms if saved.HasField("terms") else None
        self.now = saved.seen_ms
        self._full_at_ns = saved.full_at_ns
        self._last_grant_ms = saved.last_grant_ms
        self._starts_empty = saved.starts_empty
        self._max_receipts = max_receipts
        self._receipts = OrderedDict((receipt.key, receipt) for receipt in saved.receipts)
        self._uncollected = OrderedDict((r.key, r) for r in saved.receipts if r.uncollected)

    def summary(self) -> Bucket:
        """Give what it takes to reckon the tokens at any later time."""
        return Bucket(
            terms=self.terms, full_at_ns=self._full_at_ns, last_grant_ms=self._last_grant_ms
        )

    def saved(self) -> Bucket:
        saved = self.summary()
        saved.starts_empty, saved.seen_ms = self._starts_empty, self.now
        saved.receipts.extend(self._receipts.values())
        return saved

    @property
    def full_at_ms(self) -> int | None:
        """When the bucket is full. For one that starts empty, that depends on its next terms."""
        return None if self._starts_empty else -(-self._full_at_ns // _NS_PER_MS)

    @property
    def next_lapse_ms(self) -> int | None:
        """When the next grant goes back if its process has not collected it."""
        oldest = next(iter(self._uncollected.values()), None)
        return None if oldest is None else oldest.at_ms + LATE_MS + 1

    def available(self) -> int:
        """Give how many tokens could be granted now."""
        if self.terms is None or self._last_grant_ms > self.now:
            return 0
        missing_ns = max(self._full_at_ns - self.now * _NS_PER_MS, 0)
        return max(self.terms.burst + -missing_ns // token_ns(self.terms), 0)

    def ready_at(self, count: int) -> int:
        """Give the earliest time by which ``count`` more tokens can have been granted."""
        assert self.terms is not None
        full_at_ns = max(self._full_at_ns, self.now * _NS_PER_MS)
        at_ns = full_at_ns - (self.terms.burst - count) * token_ns(self.terms)
        return max(-(-at_ns // _NS_PER_MS), self.now, self._last_grant_ms)

    def receipt(self, key: TicketKey) -> Receipt | None:
        return self._receipts.get(_hash_of(key))

    def advance(self, now: int) -> None:
        self.now = max(self.now, now)
        if self._starts_empty and not self._last_grant_ms:
            # The run that was stopped may have granted tokens this far ahead.
            self._last_grant_ms = self.now + RESERVE_AHEAD_MS
        while (lapse_ms := self.next_lapse_ms) and lapse_ms <= self.now:
            self._give_back(next(iter(self._uncollected.values())))
        while self._receipts:
            oldest = next(iter(self._receipts.values()))
            if oldest.at_ms + _RECEIPT_MS > self.now:
                break
            self._forget(oldest)

    def adopt(self, terms: Rate) -> None:
        """Take on these terms. The bucket must have none, or be full."""
        self.terms = Rate(rate=terms.rate, per_seconds=terms.per_seconds, burst=terms.burst)
        if self._starts_empty:
            self._starts_empty = False
            self._full_at_ns = self._last_grant_ms * _NS_PER_MS + terms.burst * token_ns(terms)

    def take(self, key: TicketKey, count: int, *, uncollected: bool) -> None:
        """Grant ``count`` tokens for the time ``ready_at(count)``, and keep a receipt."""
        assert self.terms is not None
        self._last_grant_ms = at_ms = self.ready_at(count)
        self._full_at_ns = max(self._full_at_ns, at_ms * _NS_PER_MS) + count * token_ns(self.terms)
        receipt = Receipt(key=_hash_of(key), count=count, at_ms=at_ms, full_at_ns=self._full_at_ns)
        self._receipts[receipt.key] = receipt
        if uncollected:
            receipt.uncollected = True
            self._uncollected[receipt.key] = receipt
        if len(self._receipts) > self._max_receipts:
            self._forget(next(iter(self._receipts.values())))

    def note_collected(self, receipt: Receipt) -> None:
        receipt.uncollected = False
        self._uncollected.pop(receipt.key, None)

    def give_back(self, key: TicketKey) -> None:
        """Undo a grant whose tokens were not used, as far as the promise allows."""
        if (receipt := self.receipt(key)) and receipt.full_at_ns:
            self._give_back(receipt)

    def _give_back(self, receipt: Receipt) -> None:
        assert self.terms is not None
        # Without this grant the bucket might have overflowed since, and those tokens are gone.
        room_ns = receipt.full_at_ns - max(self.now, self._last_grant_ms) * _NS_PER_MS
        back_ns = max(min(receipt.count * token_ns(self.terms), room_ns), 0)
        self._full_at_ns -= back_ns
        for later in reversed(self._receipts.values()):
            if later is receipt:
                break
            # The bucket would have been fuller after that grant too, by up to all these tokens.
            later.full_at_ns = max(later.full_at_ns - receipt.count * token_ns(self.terms), 0)
        self._forget(receipt)

    def _forget(self, receipt: Receipt) -> None:
        del self._receipts[receipt.key]
        self._uncollected.pop(receipt.key, None)


def _hash_of(key: TicketKey) -> str:
    return hashlib.sha256("\0".join(key).encode()).hexdigest()[:20]
