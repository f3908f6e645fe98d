"""Refusing a temporalio in which a fact that the library's promises rest on does not hold.

Each fact is tried on temporalio's own workflow and activity machinery, which is given made-up tasks
in place of a server's. So a version that is newer than the library can pass.
"""

from temporal_threads.compat.self_check.check import UnsupportedTemporalioError, check_temporalio

__all__ = ["UnsupportedTemporalioError", "check_temporalio"]
