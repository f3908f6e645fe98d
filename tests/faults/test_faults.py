"""A short fault run, and proof that its checks can fail."""

import asyncio

import pytest

from tests.faults.checker import EXCUSING_STALL, violations
from tests.faults.messages import Ledger
from tests.faults.plants import PLANTS
from tests.faults.run import Plan, run
from tests.faults.settings import Change
from tests.faults.store import Section, Store
from tests.faults.workload import LANES

LOW_LIMITS = {"workers": 2, "jobs": 6, "rounds": 3, "entities": 1}

ONLY_LOCKS = {"jobs": 3, "lanes": LANES[:1], "entities": 0, "takers": 0}
ONLY_ENTITIES = {"jobs": 0, "entities": 1, "senders": 6, "takers": 0}
CARRYING = {**ONLY_LOCKS, "only": ("reset_lock",), "ways": ("carried",), "rounds": 3}
HELD_UP = {**ONLY_LOCKS, "only": ("cancel_holder",), "faults": 2_000}
SETTING = {**ONLY_LOCKS, "ways": ("local",), "faults": 500}
HUNTS = {
    "not-carried": ("did not get the lease", CARRYING),
    "first-run-holds": ("lost a carried lease", {**CARRYING, "faults": 2_000}),
    "one-too-many": ("overlap", {**ONLY_LOCKS, "only": ("cancel_holder",), "ways": ("local",)}),
    "free-tasks": ("overlap", {**ONLY_LOCKS, "only": ("fail_tasks",), "ways": ("gather",)}),
    "full-successor": ("tokens too many", {"jobs": 0, "entities": 0, "takers": 4}),
    "writer-joins": ("overlap", {**HELD_UP, "ways": ("reader", "single")}),
    "counts-as-one": ("overlap", {**HELD_UP, "lanes": LANES[1:2], "ways": ("several",)}),
    "keeps-its-size": ("overlap", {**SETTING, "lanes": LANES[1:2], "only": ("resize",)}),
    "never-drained": ("was drained", {**SETTING, "lanes": LANES[2:3], "only": ("drain_member",)}),
    "no-hold": ("is lost", ONLY_ENTITIES),
    "unread-dropped": ("is lost", ONLY_ENTITIES),
    "carried-twice": ("counts 2 times", ONLY_ENTITIES),
    "carried-backwards": ("counts before", ONLY_ENTITIES),
}
"""For each plant, what the run has to report, and a plan that gets there soon."""

SLOW_HUNTS = {
    "amnesia": ("terminate_lock", "blocking"),
    "no-guard": ("terminate_holder", "plain"),
    "deaf-lock": ("outstay_lease", "blocking"),
    "free-children": ("terminate_holder", "child", "plain"),
    "handler-lets-go": ("cancel_holder", "from-handler"),
}
"""The plants that show only in a long section, with the fault and the ways that lead to one."""


@pytest.mark.timeout(600)
@pytest.mark.starts_server
async def test_a_short_seed(tmp_path):
    only = (
        "kill_worker",
        "pause_script",
        "restart_server",
        "terminate_holder",
        "cancel_holder",
        "cancel_waiter",
        "fail_tasks",
        "terminate_lock",
        "reset_at_hand_over",
        "resize",
        "drain_member",
    )
    plan = Plan(seed=1, hand_offs=60, faults=len(only), scripts=1, only=only, **LOW_LIMITS)
    report = await run(plan, tmp_path)
    assert report.violations == []
    assert report.hand_offs.total() >= plan.hand_offs
    assert report.faults.total() >= plan.faults
    assert report.endings.total() > 0
    assert report.rate_limit["grants"] > 0


@pytest.mark.timeout(600)
@pytest.mark.starts_server
@pytest.mark.parametrize("plant", HUNTS)
async def test_the_run_finds_a_planted_bug(tmp_path, plant):
    finding, options = HUNTS[plant]
    report = await run(Plan(seed=1, workers=1, scripts=0, plant=plant, **options), tmp_path)
    assert any(finding in violation for violation in report.violations), report.violations


@pytest.mark.timeout(600)
@pytest.mark.starts_server
async def test_the_run_finds_the_planted_bugs_that_take_waiting(tmp_path):
    """These runs mostly sleep, so they share their time."""

    async def finds(plant, fault, *ways):
        options = {"only": (fault,), "ways": ways, "faults": 2_000, **ONLY_LOCKS}
        (tmp_path / plant).mkdir()
        plan = Plan(seed=1, workers=1, scripts=0, plant=plant, **options)
        report = await run(plan, tmp_path / plant)
        assert any("overlap" in each for each in report.violations), (plant, report.violations)

    async with asyncio.TaskGroup() as runs:
        for plant, hunt in SLOW_HUNTS.items():
            runs.create_task(finds(plant, *hunt))


def test_every_plant_is_hunted():
    assert {*HUNTS, *SLOW_HUNTS} == {*PLANTS}


@pytest.mark.parametrize("plant", PLANTS)
def test_the_library_has_what_a_plant_replaces(plant):
    original, _ = PLANTS[plant]().get_original()
    assert callable(original)


@pytest.mark.parametrize(
    ("counted", "final", "finding"),
    [
        ("a b c x", True, None),
        ("x a b c", True, None),
        ("a b c x failed", True, None),
        ("failed a b c x", True, None),
        ("a", False, None),
        ("a b x", True, "c is lost"),
        ("a c", False, "b is lost"),
        ("a b b c x", True, "b counts 2 times"),
        ("a b c x failed failed", True, "failed counts 2 times"),
        ("a c b x", True, "c counts before b"),
        ("a b c x y", True, "y was never sent"),
    ],
)
def test_the_ledger_judges_a_count(counted, final, finding):
    ledger = Ledger("entity")
    ledger.sent = {"a", "b", "c", "x", "failed"}
    ledger.acknowledged.update({"one sender": ["a", "b", "c"], "another": ["x"]})
    ledger.check(counted.split(), final=final)
    assert [finding in violation for violation in ledger.violations] == [True] * bool(finding)


def record(*stays, permits=1, stall=0):
    """Each stay is a token and two times. The first section has the stall."""
    store = Store()
    for number, (token, entered, left) in enumerate(stays):
        section = Section(str(number), "r", token, f"job {number}", entered, left, permits=permits)
        store.sections.append(section)
    store.sections[0].stall = stall
    return store


@pytest.mark.parametrize(
    ("store", "finding"),
    [
        (record((1, 0, 1), (2, 1, 2)), None),
        (record((1, 0, 2), (2, 1, 3)), "overlap"),
        (record((2, 0, 1), (1, 2, 3)), "overlap"),
        (record((1, 0, 1), (1, 2, 3)), "share a token"),
        (record((1, 0, 2), (2, 1, 3), stall=EXCUSING_STALL), None),
        (record((2, 1, 3), (1, 0, 2), stall=EXCUSING_STALL), "overlap"),
        (record((1, 0, 9), (2, 1, 2), (3, 3, 4), permits=2), None),
        (record((1, 0, 9), (2, 1, 4), (3, 3, 4), permits=2), "overlap"),
    ],
    ids=[
        "in turn",
        "together",
        "tokens fall",
        "tokens repeat",
        "the earlier lease stalled",
        "the later lease stalled",
        "within the permits",
        "past the permits",
    ],
)
def test_the_checker_judges_a_record(store, finding):
    assert [finding in violation for violation in violations(store)] == [True] * bool(finding)


@pytest.mark.parametrize(
    ("terms", "overlap"),
    [("reader reader", False), ("reader single", True), ("single reader", True)],
)
def test_only_readers_may_be_inside_together(terms, overlap):
    store = record((1, 0, 2), (2, 1, 3))
    store.sections[0].terms, store.sections[1].terms = terms.split()
    assert bool(violations(store)) == overlap


@pytest.mark.parametrize(
    ("sent", "confirmed", "is_in_force"), [(0, 1, True), (0, 3, False), (5, 6, False)]
)
def test_a_setting_binds_only_the_grants_that_surely_followed_it(sent, confirmed, is_in_force):
    store = record((1, 0, 9), (2, 4, 5), permits=3)
    later = store.sections[1]
    later.count, later.pooled, later.granted_after = 2, True, 2
    store.sizes["r"].changes.append(Change(2, sent, confirmed))
    store.drains["r"].changes.append(Change(True, sent, confirmed))
    found = " ".join(violations(store))
    assert ("was drained" in found, "overlap" in found) == (is_in_force, is_in_force)


def test_a_stall_is_no_excuse_if_the_lease_stood():
    store = record((1, 0, 2), (2, 1, 3), stall=EXCUSING_STALL)
    store.undisturbed.add("0")
    assert "overlap" in violations(store)[0]


@pytest.mark.parametrize(("later_token", "lost"), [(2, 0), (1, 1)])
def test_overlapping_appends_lose_a_write_unless_tokens_tell_them_apart(later_token, lost):
    store = Store()
    register = store.registers["r"]
    first, second = register.read(1), register.read(later_token)
    register.write(later_token, "second", second)
    register.write(1, "first", first)
    assert sum("is lost" in violation for violation in violations(store)) == lost
