"""Pins the facts in compat/activity_context.py."""

from dataclasses import replace

import pytest
from temporalio import activity
from temporalio.testing import ActivityEnvironment

from temporal_threads import compat


def logged_id():
    return activity.logger.process("", {})[1]["extra"]["temporal_activity"]["activity_id"]


def test_a_variant_has_its_own_info_heartbeat_and_log_details():
    def run():
        own_id, beats = logged_id(), []
        context, other = compat.ActivityContext(), replace(activity.info(), activity_id="other")
        variant = context.variant(lambda: other, beats.append)
        variant.run(activity.heartbeat, 1)
        assert (variant.run(activity.info), variant.run(logged_id), beats) == (other, "other", [1])
        assert logged_id() == activity.info().activity_id == own_id
        assert context.in_thread
        assert not context.is_cancelled()

    ActivityEnvironment().run(run)


def test_asynchronous_completion_is_recognised():
    with pytest.raises(BaseException) as raised:
        activity.raise_complete_async()
    assert compat.asks_to_complete_async(raised.value)
    assert not compat.asks_to_complete_async(BaseException())
