"""A database that is rolled back, as in a forced failover, forgets grants but repeats no token."""

import sqlite3
from contextlib import asynccontextmanager, closing

import pytest
from temporalio.client import Client
from temporalio.worker import Worker

from temporal_threads import Mutex, ThreadsPlugin, thread
from temporal_threads_dev_server import DevServer
from tests.support import LIGHT_RUNNER


@thread
async def takes_tokens() -> list[int]:
    tokens = []
    for _ in range(3):
        async with Mutex("stores").lock("r", 600) as lease:
            tokens.append(lease.token)
    return tokens


@asynccontextmanager
async def serving(db_file):
    """Run a server on that file, and give a function that takes three tokens."""
    async with DevServer(db_file=db_file) as server:
        client = await Client.connect(server.address, plugins=[ThreadsPlugin()])
        workflow = takes_tokens.workflow
        async with Worker(
            client, task_queue="q", workflows=[workflow], workflow_runner=LIGHT_RUNNER
        ):
            yield lambda: client.execute_workflow(workflow.run, id="taker", task_queue="q")


@pytest.mark.slow
async def test_tokens_rise_across_a_rollback(tmp_path):
    primary, replica = tmp_path / "primary.db", tmp_path / "replica.db"
    async with serving(primary) as take_tokens:
        await take_tokens()
        with closing(sqlite3.connect(primary)) as source, closing(sqlite3.connect(replica)) as copy:
            source.backup(copy)
        forgotten = await take_tokens()
    async with serving(replica) as take_tokens:
        assert min(await take_tokens()) > max(forgotten)
