"""A parent and a child thread that share a variable.

temporal-threads run samples/threads.py
temporal-threads run samples/threads.py '{"time_scale": 0.02, "child_workflow": true}'
"""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow

from temporal_threads import ChildWorkflow, Variable, current_thread, spawn, thread

PARENT_VAR = Variable("parent-var", str)


@dataclass(frozen=True)
class Options:
    time_scale: float = 1.0
    """Multiplies both sleeps, of 25 s and 45 s."""
    child_workflow: bool = False
    """Run the child as a child workflow. Nothing else changes."""


@activity.defn
async def say_hello(text: str) -> None:
    who = "parent" if current_thread().number == 0 else "child"
    print(f"Hello from the {who} thread: {text}")


async def say(text: str) -> None:
    await workflow.execute_activity(say_hello, text, start_to_close_timeout=timedelta(seconds=10))


@thread
async def child(text: str, time_scale: float) -> None:
    await say(text)
    await say(await PARENT_VAR.get())
    await PARENT_VAR.set("parent-var, as the child changed it")
    await workflow.sleep(45 * time_scale)


@workflow.defn
class Threads:
    @workflow.run
    async def run(self, options: Options = Options()) -> None:
        PARENT_VAR.declare("parent-var, as the parent declared it")
        await say(await PARENT_VAR.get())
        placement = ChildWorkflow() if options.child_workflow else None
        running = spawn(child, "the child's input", options.time_scale, placement=placement)
        await workflow.sleep(25 * options.time_scale)
        # At a small time scale the sleep alone could end before a busy worker has run the child.
        await say(await PARENT_VAR.wait_until(lambda text: "changed" in text))
        await running
