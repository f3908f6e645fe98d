"""Running one function over many items.

A fan-out runs in three places. ``caller`` runs in the user's workflow, and starts a child workflow.
``workflow`` is that child, which starts the activities. ``activity`` runs on their workers.

``api`` and ``shards`` are the public functions for workflows, and ``progress`` runs in a client.
The other modules here hold the names, values and types that these parts share.
"""
