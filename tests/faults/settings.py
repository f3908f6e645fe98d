"""What the nemesis has set, and when: a semaphore's size, or whether a member is drained."""

import math
import time
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class Change:
    """The times are on the machine's monotonic clock. It takes effect between them."""

    value: object
    sent: float
    confirmed: float = math.inf


class Setting:
    """The changes to one setting, each of which is confirmed before the next is sent."""

    def __init__(self):
        self.changes = []

    @contextmanager
    def changing_to(self, value):
        self.changes.append(change := Change(value, time.monotonic()))
        yield
        change.confirmed = time.monotonic()

    def values_at_grant(self, section, default):
        """Give each value that it may have had when the lease of ``section`` was granted."""
        values = [default]
        for change in self.changes:
            if change.confirmed < section.granted_after:
                values = []
            if change.sent <= section.entered:
                values.append(change.value)
        return values
