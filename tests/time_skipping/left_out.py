"""The core tests that cannot run on the time-skipping server, by what that server lacks."""

from tests.locks.support import KINDS, VARIANTS

_LEFT_OUT = {
    "resets": [
        "test_a_reset_keeps_the_order_and_repeats_no_value",
        "test_the_child_of_a_run_that_was_reset_cannot_write_to_the_new_run",
        "test_a_child_that_is_reset_after_its_parents_end_is_told_so",
        "test_a_pools_lease_outlasts_a_reset_to_before_the_loan",
        *(
            f"test_a_lock_that_is_stopped_between_the_runs_keeps_the_lease[{kind}-reset]"
            for kind in [*KINDS, *VARIANTS]
        ),
        "test_a_lease_that_is_taken_after_a_reset_is_carried",
        "test_a_lock_that_continues_as_new_between_the_runs_keeps_the_lease",
        "test_a_run_that_is_reset_has_lost_the_lease_and_cannot_release_it",
        "test_a_run_that_is_reset_as_it_hands_over_carries_only_the_loss",
    ],
    "visibility, by which a lock that a Go caller starts finds its terminated predecessor": [
        "test_a_successor_that_a_go_caller_starts_finds_its_predecessor",
        "test_a_run_in_a_grace_period_does_not_keep_a_short_go_timeout_either",
    ],
    "a timeout for sticky task queues, so a cached workflow cannot move to another worker": [
        "test_the_sum_is_exact_while_workers_restart",
        "test_a_value_that_comes_with_the_timeout_is_delivered_or_stays",
        "test_a_cancel_in_the_same_task_as_the_signal_stops_a_continue_as_new",
        "test_a_killed_worker_loses_no_item",
        "test_a_bug_fails_the_task_and_a_fixed_worker_resumes[child-nothing]",
        "test_a_bug_fails_the_task_and_a_fixed_worker_resumes[child-blocks]",
        "test_a_script_that_ends_without_unlocking_frees_the_lock",
        "test_a_holder_whose_worker_was_down_runs_no_more_of_its_block",
        "test_a_waiter_whose_grant_expired_during_an_outage_asks_again",
        "test_an_extension_counts_only_once_it_is_confirmed",
        "test_trying_succeeds_after_the_only_host_has_died_holding",
        "test_updates_replay_that_find_a_run_with_held_signals_on_a_new_worker",
        "test_updates_see_the_run_methods_variable_and_replay",
        "test_so_does_one_update_of_an_old_run",
        "test_several_updates_of_an_old_run_do_after_any_signal",
    ],
    "DescribeTaskQueue": [
        "test_a_waiter_says_so_when_no_worker_serves_the_lock",
        "test_a_process_that_hosts_no_locks_warns_when_nobody_does",
    ],
    "the refusal of a workflow's signal to itself": [
        "test_malformed_signals_are_logged_and_ignored"
    ],
    "the refusal of a query to a run that closed before its first task": [
        "test_a_lock_that_was_terminated_before_its_first_task_has_no_table_to_tell"
    ],
    "the memo after continue-as-new": [
        "test_carrying_leaves_the_users_memo_as_temporalio_would",
        "test_a_megabyte_is_carried_and_passes_the_codec",
        "test_an_interceptor_that_adds_to_the_memo_does_not_lose_the_rest",
    ],
    "a way to continue as new in a flood of signals, and to pass them all to the next run": [
        "test_rollover_waits_for_go_callers_as_long_as_the_limits_allow",
        "test_a_request_delivered_twice_leaves_no_holder_behind[after a rollover-]",
        "test_a_thread_that_carries_for_ever_is_stopped_before_the_history_is_full",
        "test_signals_that_never_pause_stay_in_order",
        "test_signals_stream_in_across_four_continue_as_news",
        "test_a_background_child_loses_no_signal_at_continue_as_new",
        "test_a_successor_honours_the_outstanding_lease_and_the_queue[rolled over-]",
        "test_an_idle_run_does_not_keep_a_go_callers_timeout[True-]",
    ],
    "continue-as-new after a request to cancel": [
        "test_a_cancel_in_a_runs_first_task_stops_a_continue_as_new_unless_it_is_swallowed",
        "test_only_its_clean_up_takes_a_value_after_a_cancel[child-continues-expected2]",
    ],
    "word to a parent that its child was terminated": [
        "test_a_receiver_that_has_ended_takes_nothing[terminated]",
        "test_a_value_that_cannot_reach_a_terminated_child_comes_back",
        "test_so_does_the_retry_of_a_child_that_was_terminated",
        "test_word_of_a_rescue_comes_up_from_any_depth[terminate]",
        "test_a_retry_is_refused_if_the_last_arguments_cannot_be_read",
        "test_a_terminated_child_workflow_is_a_failed_thread",
        "test_work_that_may_still_run_gets_the_grace_period[a child is terminated]",
    ],
    "the retry of a run that timed out": [
        "test_values_for_a_run_that_timed_out_go_to_its_retry_in_order"
    ],
    "a record of the earlier attempts of an activity that is cancelled between two": [
        "test_work_that_may_still_run_gets_the_grace_period[a cancel between attempts]",
    ],
    "next_retry_delay for workflows": [
        "test_a_childs_retry_policy_sees_its_error_and_the_handler_the_last_attempt"
    ],
    "the cancel of a timer or an activity that has just ended": [
        "test_senders_together_never_pass_the_capacity",
        "test_the_tree_says_which_channel_a_child_waits_for",
    ],
    "a wait of over 20 s for a result": [
        "test_a_request_delivered_twice_leaves_no_holder_behind[after an idle exit-]"
    ],
    "cron schedules of under a minute": ["test_a_cron_run_inherits_nothing"],
    "the removal of a search attribute": ["test_a_search_attribute_follows_its_variable"],
}
_LACKS = {test: lack for lack, tests in _LEFT_OUT.items() for test in tests}


def lack_of(item):
    """Return what the server lacks for this test, or None if the test can run."""
    return _LACKS.get(item.name) or _LACKS.get(item.originalname)
