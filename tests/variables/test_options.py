"""Appending to a variable, keeping it secret, and showing it as a search attribute."""

import enum
from dataclasses import dataclass
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, SecretStr
from temporalio import workflow
from temporalio.api.common.v1 import Payload
from temporalio.api.operatorservice.v1 import AddSearchAttributesRequest
from temporalio.common import SearchAttributeKey
from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    JSONPlainPayloadConverter,
)
from temporalio.exceptions import ApplicationError

from temporal_threads import ChildWorkflow, LimitError, Variable, spawn, thread
from tests.observe.support import tree_of, walk
from tests.support import LIGHT_RUNNER, events, gate, until, where


@dataclass
class Page:
    number: int


PAGES = Variable("pages", list[Page])
TOTAL = Variable("total", int)


@thread
async def appends() -> list[Page]:
    page = Page(1)
    assert await PAGES.append(page) is None
    page.number = 99
    await PAGES.append(Page(2))
    await PAGES.update(lambda pages: pages[::-1])
    await PAGES.append(Page(3))
    with pytest.raises(TypeError, match=r"is a list\[Page\], and this str is no item"):
        await PAGES.append("no page")
    for variable in (TOTAL, Variable("total", list[int])):
        with pytest.raises(TypeError, match="needs a list, and variable 'total' holds int"):
            await variable.append(1)
    return await PAGES.get()


@thread
async def is_appended_to(placement: str) -> list[Page]:
    PAGES.declare([])
    TOTAL.declare(0)
    assert await spawn(appends, placement=where(placement)) == PAGES.peek()
    return PAGES.peek()


class ReversedJSON(JSONPlainPayloadConverter):
    """An encoding whose lists cannot be joined as text."""

    def __init__(self):
        super().__init__(encoding="test/reversed")

    def to_payload(self, value):
        payload = super().to_payload(value)
        return Payload(metadata=payload.metadata, data=payload.data[::-1])

    def from_payload(self, payload, type_hint=None):
        return super().from_payload(Payload(data=payload.data[::-1]), type_hint)


class Reversing(CompositePayloadConverter):
    def __init__(self):
        *others, plain = DefaultPayloadConverter.default_encoding_payload_converters
        super().__init__(*others, ReversedJSON(), plain)


@pytest.mark.parametrize(
    "temporal_options", [{}, {"data_converter": DataConverter(payload_converter_class=Reversing)}]
)
async def test_append_adds_a_copy_of_one_item(runner, placement):
    assert await runner.run(is_appended_to, placement) == [Page(2), Page(1), Page(3)]


TEXTS = Variable("texts", list[str])


@thread
async def follows() -> list[int]:
    def enough(texts):
        seen.append([len(text) for text in texts])
        return len(texts) == 4

    seen = []
    await TEXTS.wait_until(enough)
    return seen[-1]


@thread
async def is_followed() -> list[int]:
    TEXTS.declare(["x" * 50_000])
    follower = spawn(follows, placement=ChildWorkflow())
    for number in range(1, 4):
        await gate(f"append {number}")
        await TEXTS.append("y" * number)
    return await follower


async def test_a_waiter_in_a_child_is_sent_only_the_new_items(runner):
    async with runner.running(is_followed) as handle:
        for number in range(1, 4):

            async def is_watching(number=number):
                return len(await events(handle, "workflow_execution_signaled")) > number

            await until(is_watching)
            runner.open(f"append {number}")
        assert await runner.result(handle) == [50_000, 1, 2, 3]
    replies = await events(handle, "signal_external_workflow_execution_initiated")
    assert [reply.ByteSize() > 50_000 for reply in replies] == [True, False, False, False]


CARD = Variable("card", str, secret=True, carry=True)


@thread
async def fails_with_a_card() -> None:
    CARD.declare("4111-child")
    raise ApplicationError("on purpose")


@thread
async def has_cards(placement: str, again: bool) -> str:
    if not again:
        CARD.declare("4111-carried")
        workflow.continue_as_new(args=[placement, True])

    async def handler(error):
        await gate(await CARD.get())

    await spawn(fails_with_a_card, placement=where(placement), on_failure=handler)
    return await CARD.get()


async def test_the_tree_never_shows_a_secret(runner, placement):
    async with runner.running(has_cards, placement, False) as handle:
        await runner.seen("4111-child")
        tree = await tree_of(handle, runner.client)
        runner.open("4111-child")
        assert await runner.result(handle) == "4111-carried"
    shown = [variable.json for each in walk(tree.root) for variable in each.variables]
    assert shown == ['"<secret>"'] * 2


class State(enum.StrEnum):
    TRIAL = "trial"
    ACTIVE = "active"


KEYS = {
    "state": SearchAttributeKey.for_keyword("VariableState"),
    "paid": SearchAttributeKey.for_float("VariablePaid"),
    "tags": SearchAttributeKey.for_keyword_list("VariableTags"),
    "due": SearchAttributeKey.for_datetime("VariableDue"),
}
STATE = Variable("state", State, search_attribute=KEYS["state"])
PAID = Variable("paid", int, carry=True, search_attribute=KEYS["paid"])
TAGS = Variable("tags", list[str], search_attribute=KEYS["tags"])
DUE = Variable("due", datetime | None, search_attribute=KEYS["due"])
NEW_YEAR = datetime(2030, 1, 1, tzinfo=UTC)


@thread
async def pays() -> None:
    await PAID.add(5)
    await TAGS.append("paid")
    with pytest.raises(TypeError, match=r"'VariableDue', whose type is DATETIME.*time zone"):
        await DUE.set(NEW_YEAR.replace(tzinfo=None))
    with pytest.raises(LimitError, match="'VariableTags' may have 2,048"):
        await TAGS.append("x" * 3000)
    assert [await DUE.get(), await TAGS.get()] == [NEW_YEAR, ["paid"]]


@thread
async def is_searchable(placement: str, again: bool) -> None:
    STATE.declare(State.TRIAL)
    PAID.declare(0)
    TAGS.declare([])
    DUE.declare(NEW_YEAR)
    for _ in range(100):
        await PAID.add(1)
    if not again:
        workflow.continue_as_new(args=[placement, True])
    await spawn(pays, placement=where(placement))
    await gate("midway")
    await STATE.set(State.ACTIVE)
    await DUE.set(None)


async def test_a_search_attribute_follows_its_variable(runner, placement):
    await runner.client.operator_service.add_search_attributes(
        AddSearchAttributesRequest(
            namespace=runner.client.namespace,
            search_attributes={key.name: int(key.indexed_value_type) for key in KEYS.values()},
        )
    )

    async def attributes():
        found = (await handle.describe()).typed_search_attributes
        return [found.get(key) for key in KEYS.values()]

    async with runner.running(is_searchable, placement, False) as handle:
        await runner.seen("midway")
        assert await attributes() == ["trial", 205, ["paid"], NEW_YEAR]
        runner.open("midway")
        await runner.result(handle)
    assert await attributes() == ["active", 205, ["paid"], None]
    assert len(await events(handle, "upsert_workflow_search_attributes")) < 8


def test_a_secret_cannot_be_a_search_attribute():
    with pytest.raises(ValueError, match="cannot be secret"):
        Variable("state", str, secret=True, search_attribute=KEYS["state"])


@thread
async def is_not_registered() -> None:
    key = SearchAttributeKey.for_int("VariableUnregistered")
    Variable("n", int, search_attribute=key).declare(1)


async def test_an_attribute_that_is_not_registered_is_named(runner):
    runner.temporal.replay_at_exit = False
    assert "VariableUnregistered" in str(await runner.bug(is_not_registered))


class Login(BaseModel):
    key: SecretStr


@thread
async def declares_a_masked_value() -> None:
    Variable("login", Login, secret=True).declare(Login(key="hunter2"))


@pytest.mark.parametrize("temporal_options", [{"data_converter": pydantic_data_converter}])
async def test_a_secret_that_the_converter_would_mask_is_refused(runner):
    error = await runner.bug(declares_a_masked_value, workflow_runner=LIGHT_RUNNER)
    assert "masks a secret" in str(error)


@workflow.defn
class HasABacklog:
    @workflow.run
    async def run(self) -> int:
        PAGES.declare([Page(number) for number in range(100)])
        return len(await PAGES.wait_until(lambda pages: len(pages) == 120))

    @workflow.signal
    async def add(self) -> None:
        await PAGES.update(lambda pages: [*pages, Page(0)])


@pytest.mark.tuning(work_per_task=1000)
async def test_the_handlers_of_a_first_task_spread_their_writes_over_tasks(runner):
    handle = await runner.start(HasABacklog)
    for _ in range(20):
        await handle.signal("add")
    async with runner.worker(HasABacklog):
        assert await runner.result(handle) == 120
    assert len(await events(handle, "timer_started")) >= 4
