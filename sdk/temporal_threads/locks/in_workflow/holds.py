"""Keeps former names importable, until their users import from ``attachment`` instead."""

from temporal_threads.locks.in_workflow.attachment import LEASES_HEADER, running_work_notice

__all__ = ["LEASES_HEADER", "unquiet_notice"]

unquiet_notice = running_work_notice
