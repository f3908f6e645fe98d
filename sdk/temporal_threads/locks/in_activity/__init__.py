"""Stopping an activity when its lease ends, and keeping the lock until it has stopped."""
