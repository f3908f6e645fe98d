"""Logging for the commands that run users' code."""

import logging
import sys

from temporalio import activity, workflow
from temporalio.runtime import (
    LogForwardingConfig,
    LoggingConfig,
    Runtime,
    TelemetryConfig,
    TelemetryFilter,
)

from temporal_threads.cli import output


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return output.printable(super().format(record))


class _Handler(logging.Handler):
    """Looks ``sys.stderr`` up each time, as progress bars replace it to keep lines above them."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def show_logs(*, brief: bool) -> None:
    """Send workflow and activity logs from INFO, and all others from WARNING, to stderr.

    Brief logs are bare messages. Otherwise each has its time, level, workflow and activity.
    """
    handler = _Handler()
    handler.setFormatter(
        _Formatter("%(message)s" if brief else "%(asctime)s %(levelname)s %(message)s")
    )
    logging.getLogger().addHandler(handler)
    workflow.logger.base_logger.setLevel(logging.INFO)
    activity.logger.base_logger.setLevel(logging.INFO)
    workflow.logger.workflow_info_on_message = not brief
    activity.logger.activity_info_on_message = not brief

    # Left alone, temporalio's native core writes coloured text to the terminal by itself.
    core = LoggingConfig(
        filter=TelemetryFilter(core_level="ERROR" if brief else "WARN", other_level="ERROR"),
        forwarding=LogForwardingConfig(logger=logging.getLogger("temporalio.core")),
    )
    Runtime.set_default(
        Runtime(telemetry=TelemetryConfig(logging=core)), error_if_already_set=False
    )
