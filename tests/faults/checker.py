"""What the store's record must show."""

from collections import defaultdict

from tests.faults.ways import READER
from tests.faults.workload import GRACE

EXCUSING_STALL = GRACE / 4
"""An activity that cannot confirm its lease is cancelled this long before the lock moves on."""


def violations(store):
    found = [
        f"{resource}: the acknowledged write of lease {element} is lost"
        for resource, register in store.registers.items()
        for element in register.lost()
    ]
    holders = {}
    for section in store.sections:
        first = holders.setdefault((section.resource, section.token), section.holder)
        if first != section.holder:
            found.append(f"{section.resource}: {first} and {section.holder} share a token")
        if section.pooled and all(store.drains[section.resource].values_at_grant(section, False)):
            found.append(f"{section.resource}: {section.holder} got it while it was drained")
    for late, others in overlaps(store):
        if not is_excused(late, store):
            found.append(f"{late.resource}: overlap of {late} with {others}")
    return found


def is_excused(section, store):
    """No lock can stop a process that stands still while its lease, or its attempt, runs out.

    Such a section's writes are still checked, as the store has to refuse them.
    """
    return section.stall >= EXCUSING_STALL and section.id not in store.undisturbed


def overlaps(store):
    """Each ended section that was inside when later leases left no room for it, with those."""
    by_resource = defaultdict(list)
    for section in store.sections:
        by_resource[section.resource].append(section)
    for resource, stays in by_resource.items():
        found = (
            _overtaken(stays) if stays[0].permits == 1 else _crowded(stays, store.sizes[resource])
        )
        yield from ((late, others) for late, others in found if late.left != float("inf"))


def _overtaken(sections):
    """Stricter than overlap: once a later lease has entered, an earlier one never may again.

    That does not hold between two readers.
    """
    first = first_writer = None
    for section in sorted(sections, key=lambda s: (s.token, s.entered), reverse=True):
        rival = first_writer if section.terms == READER else first
        if rival and rival.token > section.token and rival.entered < section.left:
            yield section, [rival]
        if first is None or section.entered < first.entered:
            first = section
        if section.terms != READER and (not first_writer or section.entered < first_writer.entered):
            first_writer = section


def _crowded(sections, size):
    """Shrinking evicts nobody, so it is the size at the latest grant that counts."""
    inside = []
    for section in sorted(sections, key=lambda s: s.entered):
        inside = [*(s for s in inside if s.left > section.entered), section]
        latest = max(inside, key=lambda s: s.token)
        room = max(each or latest.permits for each in size.values_at_grant(latest, None))
        if sum({s.token: s.count for s in inside}.values()) > room:
            # Leases of a semaphore end in any order, so any of them may be the one that is late.
            late = max(inside, key=lambda s: (s.left == float("inf"), s.stall))
            yield late, [s for s in inside if s is not late]
