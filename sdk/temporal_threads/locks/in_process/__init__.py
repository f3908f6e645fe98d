"""Taking, holding and releasing locks in a script or an activity.

A lock grants leases only to workflows, so each request starts a proxy workflow that waits and
holds for this process. ``proxy`` talks to that workflow from the background loop, and ``lease``
ties the lease to a task on the user's loop.
"""
