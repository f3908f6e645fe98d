"""The truth table of what leaves a scope."""

from itertools import product

import pytest

from temporal_threads.threads.outcome import Abort, Body, Outcome, ScopeEnd, outcome_of

# The columns are the fields of ScopeEnd, and then the outcome. A * stands for every value.
TABLE = """
RETURNED   NONE           no   *    no   AS_IS
RETURNED   NONE           yes  *    no   TIMEOUT
RETURNED   NONE           *    *    yes  THREAD_FAILURES
RETURNED   THREAD_FAILED  *    *    yes  THREAD_FAILURES
RETURNED   WITH_ERROR     *    *    *    ABORT_ERROR

FAILED     NONE           *    *    *    AS_IS
FAILED     THREAD_FAILED  *    *    yes  AS_IS
FAILED     WITH_ERROR     *    *    *    ABORT_ERROR

CANCELLED  NONE           no   *    *    CANCELLED
CANCELLED  NONE           yes  no   *    TIMEOUT
CANCELLED  NONE           yes  yes  *    CANCELLED
CANCELLED  THREAD_FAILED  no   *    yes  CANCELLED
CANCELLED  THREAD_FAILED  yes  no   yes  THREAD_FAILURES
CANCELLED  THREAD_FAILED  yes  yes  yes  THREAD_FAILURES_THEN_CANCEL
CANCELLED  WITH_ERROR     no   *    *    CANCELLED
CANCELLED  WITH_ERROR     yes  no   *    ABORT_ERROR
CANCELLED  WITH_ERROR     yes  yes  *    CANCELLED
"""
ROWS = [" ".join(row.split()) for row in TABLE.splitlines() if row]
FLAGS = {"no": [False], "yes": [True], "*": [False, True]}


def cases(row):
    body, abort, *flags, _ = row.split()
    return [(Body[body], Abort[abort], *values) for values in product(*map(FLAGS.get, flags))]


@pytest.mark.parametrize("row", ROWS)
def test_each_row(row):
    assert {outcome_of(ScopeEnd(*case)) for case in cases(row)} == {Outcome[row.split()[-1]]}


def test_the_table_has_every_case_once():
    # The thread whose failure aborts a scope is always among its uncollected failures.
    possible = {
        case
        for case in product(Body, Abort, *[FLAGS["*"]] * 3)
        if case[1] is not Abort.THREAD_FAILED or case[-1]
    }
    listed = [case for row in ROWS for case in cases(row)]
    assert len(listed) == len(possible)
    assert set(listed) == possible
