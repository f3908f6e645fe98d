"""Pins how a workflow's tasks are created, and what a statement that drops a value looks like."""

import asyncio

from temporalio import workflow

from temporal_threads.compat.bytecode import caller_discards_result
from temporal_threads.compat.tasks import on_task_created


@workflow.defn(sandboxed=False)
class CreatesTasks:
    @workflow.run
    async def run(self) -> list[bool]:
        async def own_task():
            return asyncio.current_task()

        creators, main = {}, asyncio.current_task()
        on_task_created(
            asyncio.get_running_loop(), lambda task: creators.update({task: asyncio.current_task()})
        )
        async with asyncio.TaskGroup() as group:
            in_group = group.create_task(own_task())
        tasks = [
            in_group,
            *await asyncio.gather(own_task()),
            await asyncio.create_task(own_task()),
            await asyncio.shield(own_task()),
        ]
        return [creators.get(task) is main for task in tasks]


async def test_every_new_task_is_announced_in_the_task_that_creates_it(runner):
    assert await runner.run(CreatesTasks) == [True] * 4


def test_only_a_call_that_is_a_statement_discards_its_result():
    answers = []
    library = {
        "__name__": "temporal_threads.locks.any",
        "ask": caller_discards_result,
        "to": answers,
    }
    exec("def call(*args, **options): to.append(ask())", library)
    call = library["call"]
    # The interpreter rewrites code that runs often.
    for _ in range(100):
        call()
        call(1, name=2)
        call(*answers[:0], name=2)
        kept = call()
        str(call())
        assert kept is call()
        assert answers == [True] * 3 + [False] * 3
        answers.clear()
