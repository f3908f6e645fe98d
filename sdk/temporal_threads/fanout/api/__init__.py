"""The functions with which a workflow starts a fan-out, one in each module.

Each has overloads for type checkers, made of the parts in ``signatures``. Its implementation names
every option, for ``help``, and has ``**unknown`` only to answer a wrong option with the right ones.
mypy cannot compare such an implementation with overloads that have ``*args: *Args``, so that check
is switched off, and a test makes sure that both have the same options.
"""
