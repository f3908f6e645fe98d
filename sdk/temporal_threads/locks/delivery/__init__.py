"""Sending messages to locks, and starting a lock that is not running.

``messages`` addresses a message, and ``client`` sends it. Workflow code has no client, so it calls
``workflow``, which runs the local activity in ``activity``. ``other_queues`` finds a lock that
another fleet has left running without a worker.
"""
