"""A name in a message, a header or a history selects a class only from a fixed list."""

import ast
import builtins
from pathlib import Path

import pytest
from temporalio import workflow
from temporalio.exceptions import ApplicationError

import temporal_threads
from temporal_threads import ChildWorkflow, ThreadsError, Variable, errors, spawn, thread
from temporal_threads.threads.failures import error_named, unpack
from tests.support import events, until

COUNT = Variable("count", int)


@thread
async def waits_for_a_change() -> list[str]:
    try:
        await COUNT.wait_until(lambda count: count > 0)
    except Exception as error:
        return [type(error).__name__, str(error)]
    return []


@thread
async def owns_the_variable() -> list[str]:
    COUNT.declare(0)
    placement = ChildWorkflow(id=f"{workflow.info().workflow_id}-child")
    return await spawn(waits_for_a_change, placement=placement)


@pytest.mark.parametrize(
    ("name", "raised"),
    [
        ("print", ["ApplicationError", "print: planted text"]),
        ("SystemExit", ["ApplicationError", "SystemExit: planted text"]),
        ("OverflowError", ["OverflowError", "planted text"]),
    ],
)
async def test_a_forged_variable_reply_calls_nothing(runner, capsys, name, raised):
    async with runner.running(owns_the_variable) as handle:

        async def the_watch():
            return (await events(handle, "workflow_execution_signaled"))[1:]

        (watch,) = await until(the_watch)
        (request,) = await runner.client.data_converter.decode(watch.input.payloads[:1])
        reply = {"id": request["id"], "outcome": "RAISED", "message": name}
        child = runner.client.get_workflow_handle(f"{handle.id}-child")
        await child.signal("temporal-threads.variable-reply", args=[reply, "planted text"])
        assert await runner.result(handle) == raised
    assert "planted text" not in capsys.readouterr().out


def test_no_builtin_name_gives_anything_but_an_exception():
    for name in dir(builtins):
        error = error_named(name, "text")
        assert type(error).__name__ == name or error.type == name
        assert isinstance(error, Exception)


def _failure(type, fields):
    return ApplicationError("text", {errors.FIELDS_KEY: fields}, type=type)


def test_a_failure_restores_each_of_the_librarys_errors_and_no_other_name():
    fields = dict.fromkeys(
        ["variable", "limit", "index", "failed", "resource", "token", "reason"], 1
    ) | {"cycle": ["text"]}
    restored = {
        name
        for name in {*dir(builtins), *dir(errors)} - {"TimeoutError"}
        if type(unpack(_failure(name, fields))) is not ApplicationError
    }
    ours = {
        name
        for name, cls in vars(errors).items()
        if isinstance(cls, type) and issubclass(cls, ThreadsError)
    }
    assert restored == ours - {"ThreadFailedError"}


@pytest.mark.parametrize("type", ["LockLostError", "ThreadFailedError"])
@pytest.mark.parametrize("fields", [{}, "text", {"other_failures": [1], "threads": 1}])
def test_a_failure_without_the_fields_of_its_type_stays_as_it_is(type, fields):
    error = _failure(type, fields)
    error.__cause__ = ValueError()
    assert unpack(error) is error


def test_only_the_command_line_finds_code_by_name():
    """It imports what its user names. Elsewhere a name could have come from a message."""
    package = Path(temporal_threads.__file__).parent
    loaders = {"eval", "exec", "__import__", "import_module", "importlib", "pickle", "marshal"}
    found = set()
    for file in package.rglob("*.py"):
        if "_pb2" in file.name:
            continue
        for node in ast.walk(ast.parse(file.read_text())):
            names = {getattr(node, field, None) for field in ("id", "attr", "name")}
            if names & loaders or "getattr(builtins" in _call_text(node):
                found.add(file.relative_to(package).as_posix())
    # A fan-out copies an argument by unpickling what it has itself just pickled.
    assert found == {"cli/modules.py", "fanout/activity/item.py"}


def _call_text(node):
    return ast.unparse(node) if isinstance(node, ast.Call) else ""
