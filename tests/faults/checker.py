"""What the store's record must show."""

from collections import defaultdict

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
    for late, others in overlaps(store.sections):
        if not is_excused(late, store):
            found.append(f"{late.resource}: overlap of {late} with {others}")
    return found


def is_excused(section, store):
    """No lock can stop a process that stands still while its lease, or its attempt, runs out.

    Such a section's writes are still checked, as the store has to refuse them.
    """
    return section.stall >= EXCUSING_STALL and section.id not in store.undisturbed


def overlaps(sections):
    """Each ended section that was inside when later leases left no room for it, with those."""
    by_resource = defaultdict(list)
    for section in sections:
        by_resource[section.resource].append(section)
    for stays in by_resource.values():
        found = _overtaken(stays) if stays[0].permits == 1 else _crowded(stays)
        yield from ((late, others) for late, others in found if late.left != float("inf"))


def _overtaken(sections):
    """Stricter than overlap: once a later lease has entered, an earlier one never may again."""
    first = None
    for section in sorted(sections, key=lambda s: (s.token, s.entered), reverse=True):
        if first and first.token > section.token and first.entered < section.left:
            yield section, [first]
        if first is None or section.entered < first.entered:
            first = section


def _crowded(sections):
    inside = []
    for section in sorted(sections, key=lambda s: s.entered):
        inside = [*(s for s in inside if s.left > section.entered), section]
        if len({s.token for s in inside}) > section.permits:
            # Leases of a semaphore end in any order, so any of them may be the one that is late.
            late = max(inside, key=lambda s: (s.left == float("inf"), s.stall))
            yield late, [s for s in inside if s is not late]
