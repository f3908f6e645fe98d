"""Choosing and checking loopback ports for a server that is about to start."""

import errno
import socket

from temporal_threads_dev_server.errors import DevServerError, PortInUseError

HOST = "127.0.0.1"


def reserve_port() -> int:
    """Return a free port that the kernel will give to nobody else for about a minute.

    Closing an accepted connection first leaves the port in TIME_WAIT. That keeps it out of
    automatic assignment, while a listener that asks for it by number can still have it.
    """
    with socket.create_server((HOST, 0)) as listener:
        port: int = listener.getsockname()[1]
        with socket.create_connection((HOST, port)):
            listener.accept()[0].close()
    return port


def require_free(port: int) -> None:
    """Raise unless a server could listen on ``port`` now."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise PortInUseError(port) from None
        raise DevServerError(f"cannot listen on port {port}: {error.strerror}") from error
