"""Taking, holding and releasing locks in a user's workflow. All of it must stay deterministic.

``acquire`` is the way in for the public API, and ``hooks`` for the workflow interceptor. A
``lease`` has two halves, which know nothing of each other:

- ``request`` talks to the lock, in the name of a ``holder`` and through the run's ``outbox``.
  ``request_table`` routes the locks' answers to the run's requests, and keeps their timer.
- ``attachment`` says which code runs under the lease, and ``work`` tracks what that code started.
  ``tenure`` follows bare tasks, ``threads`` ends threads before a release, and ``inheritance``
  carries the lease into child workflows.

``carrying`` keeps a lease over continue-as-new, during which it is ``parked``.
``self_deadlock`` refuses a request that would wait for its own caller, and ``waits`` is the run's
part in finding every other deadlock.
"""
