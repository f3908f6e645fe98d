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


class _PrintableFormatter(logging.Formatter):
    """A formatter that escapes the characters that a terminal would act on."""

    def format(self, record: logging.LogRecord) -> str:
        return output.printable(super().format(record))


class _StderrHandler(logging.Handler):
    """A handler that looks up ``sys.stderr`` for each record.

    Progress bars replace that stream while they show, in order to keep log lines above them.
    """

    def emit(self, record: logging.LogRecord) -> None:
        try:
            print(self.format(record), file=sys.stderr, flush=True)
        except Exception:
            self.handleError(record)


def show_logs(*, brief: bool) -> None:
    """Send workflow and activity logs from INFO, and all others from WARNING, to stderr.

    Brief logs are bare messages. Otherwise each has its time, level, workflow and activity.
    """
    handler = _StderrHandler()
    handler.setFormatter(
        _PrintableFormatter("%(message)s" if brief else "%(asctime)s %(levelname)s %(message)s")
    )
    logging.getLogger().addHandler(handler)
    workflow.logger.base_logger.setLevel(logging.INFO)
    activity.logger.base_logger.setLevel(logging.INFO)
    workflow.logger.workflow_info_on_message = not brief
    activity.logger.activity_info_on_message = not brief

    # Unless its logs are forwarded, temporalio's native core prints them itself, in colour.
    core = LoggingConfig(
        filter=TelemetryFilter(core_level="ERROR" if brief else "WARN", other_level="ERROR"),
        forwarding=LogForwardingConfig(logger=logging.getLogger("temporalio.core")),
    )
    Runtime.set_default(
        Runtime(telemetry=TelemetryConfig(logging=core)), error_if_already_set=False
    )
