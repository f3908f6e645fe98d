"""Operators' commands for one thread: pause, resume, cancel, retry, skip and fail.

A client first has the workflow check a command, by a query. So a command that is refused, or that
no worker could read, leaves nothing in the history. The command then goes as a signal to that very
run, and a last query gives its outcome.

An update would do all three at once, but the server admits only ten at a time. The user's own
could take every place while they wait for the very thread that is to be resumed.

The commands for fan-outs, which only set values, are in ``fan_outs``.
"""
