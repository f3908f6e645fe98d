"""The error texts in ``compat.error_texts`` that can be produced without a server."""

import pytest
from google.protobuf.json_format import ParseError
from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.client import WorkflowHistory
from temporalio.converter import DataConverter
from temporalio.worker._workflow import _DeadlockError

from temporal_threads.compat import error_texts


def test_a_deadlock_is_recognised():
    assert error_texts.is_deadlock(_DeadlockError.from_deadlocked_workflow(_NoThread(), 2))
    assert not error_texts.is_deadlock(RuntimeError("deadlock"))


class _NoThread:
    def get_thread_id(self):
        return None


def test_an_unknown_encoding_is_recognised_as_a_cause():
    with pytest.raises(KeyError) as raised:
        DataConverter.default.payload_converter.from_payload(Payload(metadata={"encoding": b"x"}))
    wrapper = RuntimeError("Failed decoding arguments")
    assert not error_texts.is_unknown_encoding(wrapper)
    wrapper.__cause__ = raised.value
    assert error_texts.is_unknown_encoding(wrapper)


def test_the_reason_for_a_bad_event_starts_with_its_field():
    with pytest.raises(ParseError) as raised:
        WorkflowHistory.from_json("", {"events": [{"eventTime": "noon"}]})
    assert error_texts.history_parse_reason(raised.value).startswith("Failed to parse eventTime")


async def test_only_blank_lines_are_removed_from_a_stack_trace():
    def fail():
        raise ValueError

    with pytest.raises(ValueError) as raised:
        fail()
    failure = Failure()
    await DataConverter.default.encode_failure(raised.value, failure)
    lines = failure.stack_trace.splitlines()
    assert "" in lines
    assert error_texts.without_blank_lines(failure.stack_trace).splitlines() == [
        *filter(None, lines)
    ]
