"""Acting on a configuration once every plugin has changed it.

temporalio hands a configuration to each plugin in turn, and has no hook for the finished one.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from temporalio.client import Client, ClientConfig
from temporalio.worker import Replayer, ReplayerConfig, Worker, WorkerConfig


def after_client_plugins(finish: Callable[[ClientConfig], None]) -> None:
    """Have ``finish`` change the last plugin's result. Call this in ``configure_client``."""
    _before_init_from_config(Client, finish)


def after_worker_plugins(finish: Callable[[WorkerConfig], None]) -> None:
    """Have ``finish`` change the last plugin's result. Call this in ``configure_worker``."""
    _before_init_from_config(Worker, finish)


def replayer_config(replayer: Replayer) -> ReplayerConfig:
    """Give the replayer's own configuration. It reads that only after every ``run_replayer``."""
    return replayer._config


def _before_init_from_config(kind: type, finish: Callable[[Any], None]) -> None:
    """Both constructors call the plugins, and then pass the result to ``_init_from_config``."""
    owner = _under_construction(kind)
    inner = owner._init_from_config

    def init_from_config(*args: Any) -> None:
        vars(owner).pop("_init_from_config", None)
        finish(args[-1])
        inner(*args)

    owner._init_from_config = init_from_config


def _under_construction(kind: type) -> Any:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), kind):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise RuntimeError(
        f"ThreadsPlugin configures a {kind.__name__} only while that is being made: pass it in "
        "plugins=[...], and do not call its methods yourself"
    )
