"""Works. The dash in its name is on purpose: the sandbox cannot import such a name by itself."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow

from temporal_threads import ChildWorkflow, Mutex, spawn, thread


@dataclass
class Person:
    name: str


@activity.defn
def compose(name: str) -> str:
    activity.logger.info("composing for %s", name)
    print("printed by the activity")
    return f"Hello, {name}"


@thread
async def greet(name: str) -> str:
    return await workflow.execute_activity(
        compose, name, start_to_close_timeout=timedelta(minutes=1)
    )


@workflow.defn
class Greeting:
    @workflow.run
    async def run(self, person: Person, number: int = 1) -> str:
        workflow.logger.info("greeting %s", person.name)
        async with Mutex("cli").lock(workflow.info().workflow_id, 60):
            return f"{await spawn(greet, person.name, placement=ChildWorkflow())} {number}"
