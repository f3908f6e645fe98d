from temporalio import workflow

from temporal_threads import Channel, Mutex, Variable, go, signal_channel, spawn

NOTE = Variable("note", str)
NAME = "[bold]x\x1b[2J\n└─ 0.9"


async def take_the_bot() -> None:
    async with Mutex(workflow.info().workflow_id).lock("bot", 600):
        await signal_channel("finish").receive()


@workflow.defn
class Stuck:
    @workflow.run
    async def run(self) -> None:
        NOTE.declare("\x1b]0;title\x07\x9b")
        jobs = Channel[int](name="jobs")
        holder = spawn(take_the_bot, name="holder")
        go(take_the_bot, name=NAME)
        for n in range(50):
            go(jobs.receive, name=f"worker-{n}")
        await holder
