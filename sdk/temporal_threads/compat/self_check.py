"""Refusing a temporalio in which a fact that the library depends on does not hold."""

from functools import cache

import temporalio
from temporalio.worker import _activity


@cache
def check_temporalio() -> None:
    """Raise ``RuntimeError`` if the installed temporalio would break one of our promises."""
    if not hasattr(getattr(_activity, "_RunningActivity", None), "cancel"):
        raise RuntimeError(
            f"temporal-threads cannot work with temporalio {temporalio.__version__}: a running "
            "activity cannot be cancelled from its worker. Install temporalio 1.38"
        )
