"""Pins that asyncio's own helpers go through the loop methods that compat/loop_calls.py replaces.

tests/locks/test_running_work.py pins the same of temporalio's sync activities.
"""

import asyncio
import subprocess
import threading

from temporal_threads.compat.loop_calls import listen_to_loop_calls
from temporal_threads.compat.popen_calls import listen_to_popen


class Listener:
    def __init__(self):
        self.calls, self.processes = [], []

    def call_submitted(self, call, awaited):
        self.calls.append(call)

    def process_started(self, process):
        self.processes.append(process)


async def test_a_call_is_done_only_when_its_thread_is_and_other_tasks_are_not_heard():
    listener, started, may_end = Listener(), threading.Event(), threading.Event()

    async def listened_to():
        listen_to_loop_calls(listener)
        await (await asyncio.create_subprocess_exec("true")).wait()
        await (await asyncio.create_subprocess_shell("exit 3")).wait()
        await asyncio.to_thread(lambda: started.set() or may_end.wait(60))

    task = asyncio.create_task(listened_to())
    await asyncio.to_thread(started.wait, 60)
    task.cancel()
    await asyncio.wait([task])
    [call] = listener.calls
    assert not call.done()
    may_end.set()
    await asyncio.wrap_future(call)
    assert [process.get_returncode() for process in listener.processes] == [0, 3]


async def test_a_popen_is_heard_unless_it_is_the_loops_or_another_tasks():
    heard = []

    async def listened_to():
        listen_to_loop_calls(Listener())
        listen_to_popen(heard.append)
        await (await asyncio.create_subprocess_exec("true")).wait()
        await asyncio.to_thread(subprocess.run, ["false"])

    await asyncio.create_task(listened_to())
    subprocess.run(["true"], check=True)
    assert [process.args for process in heard] == [["false"]]
