import pytest

from temporal_threads.cli.connection import Connection
from temporal_threads.cli.errors import CommandError
from tests.cli.conftest import PROGRAMS

FACTORIES = PROGRAMS / "factories.py"


async def test_a_flag_beats_the_environment_which_beats_a_profile(
    cli_server, tmp_path, monkeypatch
):
    (tmp_path / "temporal.toml").write_text(
        f'[profile.staging]\naddress = "{cli_server.address}"\nnamespace = "other"\n'
    )

    async def namespace(**options):
        async with Connection(profile="staging", **options).open() as session:
            assert session.origin == "configured"
            return session.client.namespace

    assert await namespace() == "other"
    monkeypatch.setenv("TEMPORAL_NAMESPACE", "default")
    assert await namespace() == "default"
    assert await namespace(namespace="other") == "other"


async def test_a_configured_server_that_is_down_is_not_replaced(local_server, dead_address):
    with pytest.raises(
        CommandError, match=f"cannot connect to {dead_address}: Connection refused$"
    ):
        async with Connection(address=dead_address).open(throwaway=True):
            pass


async def test_a_throwaway_server_must_be_asked_for(dead_address):
    with pytest.raises(CommandError, match=f"none listens at {dead_address}"):
        async with Connection().open():
            pass


@pytest.mark.parametrize("factory", [None, "with_codec", "with_plugin", "self_contained"])
async def test_the_client_has_the_plugin_once(local_server, monkeypatch, factory):
    monkeypatch.setenv("FACTORY_ADDRESS", local_server.address)
    async with Connection(client=factory and f"{FACTORIES}:{factory}").open() as session:
        assert session.client.config()["plugins"] == [session.plugin]
        assert (session.client.data_converter.payload_codec is None) == (factory != "with_codec")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"namespace": "absent"}, "has no namespace absent"),
        ({"profile": "absent"}, "cannot load .*absent"),
        ({"client": f"{FACTORIES}"}, "takes MODULE:FACTORY"),
        ({"client": f"{FACTORIES}:absent"}, "has no function absent"),
        ({"client": f"{FACTORIES}:forgetful"}, "returned NoneType, not a Client"),
        ({"client": f"{FACTORIES}:broken"}, "failed: LookupError: no key"),
        ({"client": f"{FACTORIES}:self_contained", "namespace": "other"}, "would ignore"),
        ({"client": f"{FACTORIES}:with_plugin", "lock_task_queue": "q"}, "its own ThreadsPlugin"),
    ],
)
async def test_a_wrong_setting_is_named(local_server, options, said):
    with pytest.raises(CommandError, match=said):
        async with Connection(**options).open():
            pass
