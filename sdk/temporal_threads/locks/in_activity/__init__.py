"""Stopping an activity when the lease that it runs under ends."""
