"""A type checker knows what is on a channel."""

from tests.type_checking import check_with_mypy

PROGRAM = """
import asyncio
from typing import assert_type

from temporal_threads import Channel, Thread, on_interrupt, select, select_nowait, signal_channel
from temporal_threads import ChildWorkflow, Variable, spawn, thread as child_thread


async def count() -> int:
    return 1


async def apologise(error: BaseException) -> str:
    return "sorry"


@child_thread
async def reports(progress: Channel[int]) -> None:
    await progress.send(1)
    await progress.send("half")  # wrong


async def use(thread: Thread[float], future: asyncio.Future[bytes]) -> None:
    numbers, words = Channel[int](), signal_channel("word", str)
    await numbers.send("one")  # wrong
    numbers.send_nowait("one")  # wrong
    await select(numbers.sending("one"))  # wrong
    await select(numbers.receive())  # wrong
    wide: Channel[object] = numbers  # wrong
    on_interrupt("stop", len)  # wrong
    total: int = await spawn(count, on_failure=apologise)  # wrong
    spawn(reports, numbers, placement=ChildWorkflow())
    spawn(reports, words, placement=ChildWorkflow())  # wrong
    await Variable("pages", list[str], carry=True).append("one")
    await Variable("pages", list[str]).append(1)  # wrong
    await Variable("total", int).append(1)  # wrong
    assert_type(await numbers.receive(), int)
    async for word in words:
        assert_type(word, str)

    picked = await select(numbers, words.sending("a"), thread, future, timeout=1)
    if picked.index == 0:
        assert_type(picked.value, int)
    elif picked.index == 1:
        assert_type(picked.value, None)
    elif picked.index == 2:
        assert_type(picked.value, float)
    else:
        assert_type(picked.value, bytes)
    assert_type(select_nowait(numbers if total else None, words).value, int | str)
    assert_type((await select(*[numbers, numbers])).value, int)
"""


def test_mypy_catches_a_wrong_value_and_narrows_a_select(tmp_path):
    check_with_mypy(PROGRAM, tmp_path)
