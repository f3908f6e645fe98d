from types import ModuleType

import pytest
from temporalio import activity, workflow

from temporal_threads import thread
from temporal_threads.cli.commands.run import parse_arguments
from temporal_threads.cli.definitions import choose_workflow, find_definitions
from temporal_threads.cli.errors import UsageError


@workflow.defn(name="order.v2")
class Order:
    @workflow.run
    async def run(self, item: str, count: int = 1) -> None: ...


@workflow.defn
class Refund:
    @workflow.run
    async def run(self, reason: str = "none") -> None: ...


class Undecorated(Order): ...


@thread
async def pack() -> None: ...


@activity.defn
def charge() -> None: ...


class Mailer:
    @activity.defn
    def send(self) -> None: ...


class Proxy:
    def __getattr__(self, name):
        raise RuntimeError("used outside its context")

    def __call__(self): ...


def module(**values):
    made = ModuleType("shop")
    vars(made).update(values)
    return made


def test_each_kind_of_definition_is_found_once():
    def batched(): ...

    batched.activity = charge
    mailer = Mailer()
    found = find_definitions(
        [
            module(a=Order, b=Undecorated, c=pack, d=batched, e=Mailer, f=mailer, g=Proxy()),
            module(a=Order, b=pack.workflow, c=mailer.send),
        ]
    )
    assert found.workflows == [Order, pack.workflow]
    assert found.activities == [charge, mailer.send]


def test_the_default_workflow_is_never_a_thread_and_preferably_not_imported(monkeypatch):
    assert choose_workflow(module(a=pack.workflow, b=Order), None) is Order
    monkeypatch.setattr(Refund, "__module__", "shop")
    assert choose_workflow(module(a=Order, b=Refund), None) is Refund


def test_a_workflow_is_chosen_by_class_or_type():
    shop = module(a=Order, b=Refund)
    assert choose_workflow(shop, "Order") is choose_workflow(shop, "order.v2") is Order
    with pytest.raises(UsageError, match=r"several workflows: .* :Order, :Refund"):
        choose_workflow(shop, None)
    with pytest.raises(UsageError, match=r"no workflow named Other: .* :Order, :Refund"):
        choose_workflow(shop, "Other")
    with pytest.raises(UsageError, match=r"no @workflow\.defn class"):
        choose_workflow(module(a=pack), None)


def test_defaults_are_sent_only_to_complete_a_partial_list():
    assert parse_arguments(Order, ['"pen"']) == ["pen", 1]
    assert parse_arguments(Refund, []) == []


@pytest.mark.parametrize(
    ("texts", "said"),
    [
        ([], r"Order takes \(item, count=1\): missing a required argument: 'item'"),
        (["1", "2", "3"], "too many positional arguments"),
        (["1", "pen"], "argument 2 is not JSON"),
    ],
)
def test_wrong_arguments_are_refused(texts, said):
    with pytest.raises(UsageError, match=said):
        parse_arguments(Order, texts)
