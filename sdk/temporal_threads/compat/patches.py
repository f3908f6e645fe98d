"""What ``workflow.patched`` has answered in a run, read without writing a marker."""

from typing import Any


def patch_was_denied(loop: Any, patch_id: str) -> bool:
    """Whether ``workflow.patched`` has given False in this run, as it then always will."""
    return loop._patches_memoized.get(patch_id) is False
