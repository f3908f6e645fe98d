"""The errors of a dev server that did not start, or that stopped by itself."""


class DevServerError(Exception):
    """The dev server did not start, or stopped by itself. The message is one line."""


class ProgramNotFoundError(DevServerError):
    """There is no ``temporal`` program to run."""


class PortInUseError(DevServerError):
    """Another process listens on a port that the server needs."""

    def __init__(self, port: int) -> None:
        super().__init__(f"port {port} is in use: stop what listens there, or choose another port")
        self.port = port
        """The port that is taken."""


class DatabaseInUseError(DevServerError):
    """Another dev server has the database file open."""
