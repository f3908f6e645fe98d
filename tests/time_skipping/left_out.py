"""The core tests that cannot run on the time-skipping server, by what that server lacks."""

_LEFT_OUT = {
    "resets": [
        "test_the_child_of_a_run_that_was_reset_cannot_write_to_the_new_run",
        "test_a_child_that_is_reset_after_its_parents_end_is_told_so",
    ],
    "visibility, by which a lock that a Go caller starts finds its terminated predecessor": [
        "test_a_successor_that_a_go_caller_starts_finds_its_predecessor",
        "test_a_run_in_a_grace_period_does_not_keep_a_short_go_timeout_either",
    ],
    "a timeout for sticky task queues, so a cached workflow cannot move to another worker": [
        "test_the_sum_is_exact_while_workers_restart",
        "test_a_value_that_comes_with_the_timeout_is_delivered_or_stays",
    ],
    "DescribeTaskQueue": ["test_a_waiter_says_so_when_no_worker_serves_the_lock"],
    "the refusal of a workflow's signal to itself": [
        "test_malformed_signals_are_logged_and_ignored"
    ],
    "the refusal of a query to a run that closed before its first task": [
        "test_a_lock_that_was_terminated_before_its_first_task_has_no_table_to_tell"
    ],
    "the memo after continue-as-new": ["test_carrying_leaves_the_users_memo_as_temporalio_would"],
}
_LACKS = {test: lack for lack, tests in _LEFT_OUT.items() for test in tests}


def lack_of(item):
    """Return what the server lacks for this test, or None if the test can run."""
    return _LACKS.get(item.name) or _LACKS.get(item.originalname)
