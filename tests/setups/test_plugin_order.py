"""The plugin decides from the finished configuration, wherever it stands among other plugins."""

from dataclasses import replace

import pytest
from temporalio import workflow
from temporalio.client import Client
from temporalio.common import VersioningBehavior, WorkerDeploymentVersion
from temporalio.plugin import SimplePlugin
from temporalio.worker import Replayer, Worker, WorkerDeploymentConfig

from temporal_threads import ThreadsPlugin, thread
from temporal_threads.compat import plugin_order
from temporal_threads.observe.collect.replaying import ReplayingQuerier
from tests.observe.support import tree_of
from tests.setups.support import (
    TOUR_ACTIVITIES,
    Reverse,
    replay,
    take_the_tour,
    tour,
    use_plugins,
    where_am_i,
)
from tests.support import LIGHT_RUNNER, MINUTE, workflows_of


class Sets(SimplePlugin):
    """Replaces options of a worker or a replayer, in a copy of the configuration."""

    def __init__(self, **options):
        super().__init__("sets")
        self._options = options

    def configure_worker(self, config):
        return {**config, **self._options}

    configure_replayer = configure_worker


class Twice(Reverse):
    def __init__(self, inner):
        self._inner = inner

    async def encode(self, payloads):
        return await super().encode(await self._inner.encode(payloads))

    async def decode(self, payloads):
        return await self._inner.decode(await super().decode(payloads))


def adds_a_codec(converter):
    codec = converter.payload_codec
    return replace(converter, payload_codec=Twice(codec) if codec else Reverse())


async def test_other_plugins_may_bring_everything(runner, order):
    plugins = use_plugins(
        runner,
        order,
        SimplePlugin("code", workflows=workflows_of(tour), activities=TOUR_ACTIVITIES),
        SimplePlugin("codec", data_converter=adds_a_codec),
        Sets(workflow_runner=LIGHT_RUNNER, interceptors=[]),
    )
    async with Worker(runner.client, task_queue=runner.temporal.task_queue):
        await take_the_tour(runner)
    histories = await replay(runner, plugins=plugins)
    assert not any(b"secret" in e.SerializeToString() for each in histories for e in each.events)


@workflow.defn
class NeverCallsTheLibrary:
    @workflow.run
    async def run(self, name: str) -> str:
        return await workflow.execute_activity(where_am_i, start_to_close_timeout=MINUTE)


async def test_a_plugin_on_the_worker_may_bring_its_only_activity(runner):
    other = SimplePlugin("other", activities=[where_am_i])
    assert await runner.run(NeverCallsTheLibrary, "", activities=None, plugins=[other]) == "0"


async def test_a_plugin_that_takes_the_activities_away_stops_the_polling_for_them(runner, order):
    use_plugins(runner, order, Sets(activities=[]))
    async with runner.worker(NeverCallsTheLibrary) as worker:
        assert worker.config(active_config=True)["no_remote_activities"]


@thread(versioning_behavior=VersioningBehavior.PINNED)
async def pinned() -> None:
    pass


async def test_a_plugin_may_turn_versioning_on(runner, order):
    version = WorkerDeploymentVersion(runner.temporal.task_queue, "1")
    use_plugins(runner, order, Sets(deployment_config=WorkerDeploymentConfig(version, True)))
    async with runner.worker(pinned):
        pass


async def test_a_plugin_that_moves_the_worker_to_the_lock_queue_is_refused(runner, order):
    use_plugins(runner, order, Sets(task_queue=runner.temporal.plugin.lock_task_queue))
    with pytest.raises(ValueError, match="is for locks"):
        runner.worker(NeverCallsTheLibrary)


async def test_a_tree_by_replay_applies_a_plugins_codec_once(runner, order):
    use_plugins(runner, order, SimplePlugin("codec", data_converter=adds_a_codec))
    async with runner.running(NeverCallsTheLibrary, "a", activities=[where_am_i]) as handle:
        await runner.result(handle)
    querier = ReplayingQuerier(runner.client, 60, [NeverCallsTheLibrary])
    assert (await tree_of(handle, runner.client, querier)).root.status == "completed"


class Finishes(SimplePlugin):
    """Changes the finished configuration, as ``ThreadsPlugin`` does."""

    def __init__(self):
        super().__init__("finishes")

    def configure_client(self, config):
        plugin_order.after_client_plugins(lambda config: config.update(namespace="finished"))
        return config

    def configure_worker(self, config):
        plugin_order.after_worker_plugins(lambda config: config.update(identity=config["build_id"]))
        return config


async def test_temporalio_lets_a_plugin_change_the_finished_configuration(temporal):
    assert Client(temporal.client.service_client, plugins=[Finishes()]).namespace == "finished"
    plugins = [Finishes(), Sets(build_id="later")]
    async with temporal.worker(activities=[where_am_i], plugins=plugins) as worker:
        assert worker.config(active_config=True)["identity"] == "later"
    replayer = Replayer(workflows=[NeverCallsTheLibrary], plugins=[Sets(build_id="later")])
    plugin_order.replayer_config(replayer)["identity"] = "finished"
    assert replayer.config(active_config=True)["identity"] == "finished"
    with pytest.raises(RuntimeError, match="only while that is being made"):
        ThreadsPlugin().configure_client(temporal.client.config())
