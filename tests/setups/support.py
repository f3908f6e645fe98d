"""A workflow that uses every feature, and the parts from which these tests build set-ups."""

import uuid

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import ExternalStorage, PayloadCodec, StorageDriver, StorageDriverClaim
from temporalio.worker import Replayer

from temporal_threads import (
    ChildWorkflow,
    ResourcePool,
    ThreadsPlugin,
    Variable,
    current_thread,
    paged,
    parallel_map,
    per_item,
    signal_channel,
    spawn,
    thread,
)
from tests.fanout.support import QUICKLY, double_one, numbers
from tests.locks.support import KINDS, take
from tests.support import LIGHT_RUNNER, MINUTE, ONCE, workflows_of

SEEN = Variable("seen", list[str])


@activity.defn
async def where_am_i() -> str:
    return current_thread().path


@per_item
async def item_path(n: int) -> str:
    return f"{n} in {current_thread().path}"


@thread
async def reports_its_path() -> None:
    options = {"start_to_close_timeout": MINUTE, "retry_policy": ONCE}
    remote = await workflow.execute_activity(where_am_i, **options)
    local = await workflow.execute_local_activity(where_am_i, **options)
    await SEEN.add([f"{remote} and {local}"])


@thread
async def tour(seen: list[str]) -> list[str]:
    """Start this with the signal "carried", which is read only after continue-as-new."""
    carried = signal_channel("carried", str)
    if seen:
        return [*seen, await carried.receive()]
    SEEN.declare([])
    for kind in KINDS:
        async with take(kind, resource=kind) as lease:
            await lease.extend(60)
            await spawn(reports_its_path, placement=ChildWorkflow() if kind == "mutex" else None)
    async with take("mutex", resource="mutex"):
        await SEEN.add(await parallel_map(item_path, paged(numbers, 2), **QUICKLY))
    assert await parallel_map(double_one, [1], **QUICKLY) == [2]
    workflow.continue_as_new(SEEN.peek())


TOUR_ACTIVITIES = [where_am_i, item_path.activity, numbers, double_one]
_TOUR_RESULT = ["0.1 and 0.1", "0.2 and 0.2", "0.3 and 0.3", "0 in 0", "1 in 0", "secret"]


async def take_the_tour(runner):
    """Run ``tour`` on a worker that is up, check its result, and give its first run's handle."""
    await ResourcePool(runner.temporal.task_queue, "pool", client=runner.client).add("member")
    handle = await runner.start(tour, [], start_signal="carried", start_signal_args=["secret"])
    assert await runner.result(handle) == _TOUR_RESULT
    return runner.client.get_workflow_handle(handle.id, run_id=handle.result_run_id)


def use_plugins(runner, order, *others, **options):
    """Give ``runner`` a client with ``others`` before or after a plain plugin, and return them all.

    The harness would not replay with them in that order, so the test calls ``replay`` itself.
    """
    temporal = runner.temporal
    ours = ThreadsPlugin(
        lock_task_queue=temporal.plugin.lock_task_queue,
        limits=temporal.plugin.limits,
        tuning=temporal.plugin.tuning,
    )
    plugins = [ours, *others] if order == "ours first" else [*others, ours]
    temporal.replay_at_exit = False
    runner.client = temporal.client = Client(
        runner.client.service_client, plugins=plugins, **options
    )
    return plugins


async def replay(runner, *roots, **options):
    """Replay every history of the test, and return them."""
    histories = await runner.temporal.histories()

    async def each():
        for history in histories:
            yield history

    options.setdefault("workflow_runner", LIGHT_RUNNER)
    await Replayer(workflows=workflows_of(*roots), **options).replay_workflows(each())
    return histories


class Reverse(PayloadCodec):
    """A strict codec, which fails on a payload that it has not encoded."""

    async def encode(self, payloads):
        metadata = {"encoding": b"binary/reversed"}
        return [Payload(metadata=metadata, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        assert all(p.metadata["encoding"] == b"binary/reversed" for p in payloads)
        return [Payload.FromString(p.data[::-1]) for p in payloads]


class MemoryDriver(StorageDriver):
    """External storage in a dict."""

    def __init__(self, name="memory"):
        self._name = name
        self.stored = {}

    def name(self):
        return self._name

    async def store(self, context, payloads):
        new = {uuid.uuid4().hex: payload.SerializeToString() for payload in payloads}
        self.stored.update(new)
        return [StorageDriverClaim(claim_data={"key": key}) for key in new]

    async def retrieve(self, context, claims):
        return [Payload.FromString(self.stored[claim.claim_data["key"]]) for claim in claims]

    def for_everything(self):
        return ExternalStorage([self], payload_size_threshold=0)
