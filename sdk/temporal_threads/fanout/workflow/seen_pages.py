"""Noticing that a loader goes round in circles, in bounded memory. This module does no I/O."""

from __future__ import annotations

from hashlib import blake2b

from temporal_threads.proto.fanout_pb2 import ItemPage, SeenPages

_FINGERPRINT_BYTES = 8


def record_page(seen: SeenPages, page: ItemPage, max_bytes: int) -> bool:
    """Add ``page`` to ``seen``, and say whether its items have come before with the same cursor.

    Half of ``max_bytes`` is for the latest pages, and half for an even sample of all pages, which
    always includes the first. So a short cycle, or a return to the start, is found at its first
    repeated page. Any other is found at the next page of the sample.
    """
    digest = blake2b(b"%d:%b" % (len(page.cursor), page.cursor), digest_size=_FINGERPRINT_BYTES)
    digest.update(page.items)
    fingerprint = digest.digest()
    # A match that straddles two fingerprints is as unlikely as a collision.
    repeated = fingerprint in seen.recent or fingerprint in seen.sampled
    half = max(max_bytes // 2 // _FINGERPRINT_BYTES, 2) * _FINGERPRINT_BYTES
    seen.recent = (seen.recent + fingerprint)[-half:]
    if seen.count % 2**seen.thinned == 0:
        seen.sampled += fingerprint
    if len(sampled := seen.sampled) > half:
        kept = range(0, len(sampled), 2 * _FINGERPRINT_BYTES)
        seen.sampled = b"".join(sampled[start : start + _FINGERPRINT_BYTES] for start in kept)
        seen.thinned += 1
    seen.count += 1
    return repeated
