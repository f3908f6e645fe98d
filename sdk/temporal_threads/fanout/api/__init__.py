"""The functions with which a workflow starts a fan-out, one in each module.

Each has overloads for type checkers, made of the parts in ``signatures``. Its implementation names
every option, for ``help``. ``**unknown`` is there only to refuse a wrong option helpfully.
"""
