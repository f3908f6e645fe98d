"""The facts about how temporalio applies plugins, each with its trial."""

from types import SimpleNamespace
from typing import Any

from temporalio.client import Client, ClientConfig
from temporalio.plugin import SimplePlugin
from temporalio.service import ConnectConfig
from temporalio.worker import Replayer, Worker, WorkerConfig

from temporal_threads.compat import plugin_order
from temporal_threads.compat.self_check.fact import Fact, expect
from temporal_threads.compat.self_check.stand_ins import NAME, EmptyWorkflow


class _Finishes(SimplePlugin):
    """Adds to the name that ``_Names`` sets, although it comes first."""

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        def finish(last: ClientConfig) -> None:
            last["namespace"] += ", finished"

        plugin_order.after_client_plugins(finish)
        return config

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        def finish(last: WorkerConfig) -> None:
            last["task_queue"] += ", finished"

        plugin_order.after_worker_plugins(finish)
        return config


class _Names(SimplePlugin):
    """A later plugin, which returns another dictionary than it was given."""

    def configure_client(self, config: ClientConfig) -> ClientConfig:
        return {**config, "namespace": "named"}

    def configure_worker(self, config: WorkerConfig) -> WorkerConfig:
        return {**config, "task_queue": "named"}


class _UnconnectedWorker(Worker):
    """A worker that only keeps its configuration."""

    def _init_from_config(self, *args: Any) -> None:
        self.finished: WorkerConfig = args[-1].copy()


def _client(*plugins: SimplePlugin) -> Client:
    no_connection: Any = SimpleNamespace(config=ConnectConfig(target_host=NAME))
    return Client(no_connection, plugins=plugins)


def _client_is_finished() -> None:
    expect(_client(_Finishes("first"), _Names("second")).namespace, "named, finished")


def _worker_is_finished() -> None:
    plugins = [_Finishes("first"), _Names("second")]
    worker = _UnconnectedWorker(_client(), task_queue=NAME, plugins=plugins)
    expect(worker.finished["task_queue"], "named, finished")


def _replayer_keeps_its_config() -> None:
    replayer = Replayer(workflows=[EmptyWorkflow])
    plugin_order.replayer_config(replayer)["identity"] = NAME
    expect(replayer.config(active_config=True)["identity"], NAME)


FACTS = (
    Fact("a client's _init_from_config follows its plugins", _client_is_finished),
    Fact("a worker's _init_from_config follows its plugins", _worker_is_finished),
    Fact("a replayer's _config is the one that it uses", _replayer_keeps_its_config),
)
