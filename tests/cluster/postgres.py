"""A PostgreSQL server of the cluster's own."""

import asyncio
import os
import pwd
import secrets
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from temporal_threads_dev_server.ports import HOST
from tests.cluster.service import ClusterError, Service, run_step

USER = "temporal"

_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": 200,
    # A commit still reaches the kernel before it is answered, so only a power cut can lose it.
    "fsync": "off",
}
_AS_USER = (
    "import os, sys; os.chdir('/'); os.setgroups([]); os.setgid({0.pw_gid}); "
    "os.setuid({0.pw_uid}); os.execv(sys.argv[1], sys.argv[1:])"
)


class Postgres(Service):
    """PostgreSQL on loopback, with its data under ``directory`` and a password of its own.

    PostgreSQL refuses to run as root, so root runs it as ``nobody``.
    """

    def __init__(self, directory, port):
        self.port, self.password = port, secrets.token_hex(16)
        self._home, self._programs = directory / "postgres", _find_programs()
        self._owner = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        settings = [f"--{name}={value}" for name, value in {**_SETTINGS, "port": port}.items()]
        command = self._as_owner("postgres", "-D", self._home / "data", *settings)
        super().__init__("postgres", command, self._answers, directory / "postgres.log")

    async def create(self):
        """Make its data directory."""
        self._home.mkdir(mode=0o700)
        password_file = self._home / "password"
        password_file.write_text(self.password)
        if self._owner:
            self._home.parent.chmod(self._home.parent.stat().st_mode | 0o011)
            for path in self._home, password_file:
                os.chown(path, self._owner.pw_uid, self._owner.pw_gid)
        initdb = self._as_owner(
            "initdb",
            f"--pgdata={self._home / 'data'}",
            f"--username={USER}",
            f"--pwfile={password_file}",
            *("--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"),
        )
        who = " as the user nobody" if self._owner else ""
        await run_step(f"run initdb{who}", initdb, self.log)

    async def kill(self):
        """Stop it at once and with no checkpoint, so that it has to recover as from a crash.

        SIGKILL alone would leave its shared memory behind, and for a while its other processes.
        """
        process, self.process = self.process, None
        try:
            if process:
                with suppress(ProcessLookupError):
                    process.send_signal(signal.SIGQUIT)
                await process.wait()
        finally:
            await super().kill()

    async def _answers(self):
        command = [self._programs / "pg_isready", "-q", "-h", HOST, "-p", str(self.port)]
        check = await asyncio.create_subprocess_exec(*command, "-U", USER, "-d", "postgres", env={})
        return await check.wait() == 0

    def _as_owner(self, program, *arguments):
        launcher = [sys.executable, "-c", _AS_USER.format(self._owner)] if self._owner else []
        return [*launcher, str(self._programs / program), *map(str, arguments)]


def _find_programs():
    """Return the directory of PostgreSQL's programs. Debian keeps them off PATH."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    found = shutil.which("postgres", path=os.pathsep.join([*os.get_exec_path(), *map(str, debian)]))
    if not found:
        raise ClusterError(
            "PostgreSQL's server was not found: install the package postgresql from Debian or "
            "conda-forge, or put `postgres` on PATH"
        )
    return Path(found).resolve().parent
