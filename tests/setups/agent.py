"""A pydantic-ai agent with a fake model and one tool, and a workflow that calls it from threads."""

from temporalio import workflow

from temporal_threads import (
    ChildWorkflow,
    Mutex,
    current_thread,
    parallel_map,
    per_item,
    spawn,
    thread,
    wait_all,
)

with workflow.unsafe.imports_passed_through():
    from pydantic import BaseModel
    from pydantic_ai import Agent
    from pydantic_ai.durable_exec.temporal import PydanticAIWorkflow, TemporalDurability
    from pydantic_ai.models.test import TestModel

# This model calls each tool once, and answers with what they have returned.
agent = Agent(TestModel(), name="guide", capabilities=[TemporalDurability()])


@agent.tool_plain
async def where() -> str:
    return current_thread().path


class Answer(BaseModel):
    text: str


@thread
async def asks(question: str) -> Answer:
    return Answer(text=(await agent.run(question)).output)


@thread
async def asks_under_a_lock(namespace: str) -> Answer:
    async with Mutex(namespace).lock("model", 60):
        return await asks("Where, under a lock?")


@per_item
async def shout(answer: Answer) -> Answer:
    return Answer(text=answer.text.upper())


@workflow.defn
class Agents(PydanticAIWorkflow):
    """pydantic-ai's plugin finds the agent here, and adds its activities to the worker."""

    __pydantic_ai_agents__ = (agent,)

    @workflow.run
    async def run(self, namespace: str) -> list[str]:
        threads = [
            spawn(asks, "Where?"),
            spawn(asks, "Where?", placement=ChildWorkflow()),
            spawn(asks_under_a_lock, namespace),
            spawn(asks_under_a_lock, namespace, placement=ChildWorkflow()),
        ]
        options = {"start_to_close_timeout": 60, "task_queue": f"{namespace}-items"}
        shouts = await parallel_map(shout, [Answer(text="hi")], **options)
        return [answer.text for answer in (*await wait_all(*threads), *shouts)]
