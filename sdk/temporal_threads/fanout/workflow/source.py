"""Bringing the input's items into the backlog."""

from __future__ import annotations

import asyncio

from temporalio.common import RawValue
from temporalio.exceptions import ActivityError

from temporal_threads.errors import ThreadsError
from temporal_threads.fanout import values
from temporal_threads.fanout.sizes import PayloadSizes
from temporal_threads.fanout.workflow import start_options
from temporal_threads.fanout.workflow.activities import RunningActivities
from temporal_threads.fanout.workflow.backlog import Backlog, ItemRange
from temporal_threads.fanout.workflow.fatal_errors import raise_if_fatal, raise_if_unregistered
from temporal_threads.fanout.workflow.seen_pages import record_page
from temporal_threads.proto.fanout_pb2 import FanOutState, ItemPage
from temporal_threads.runtime import wire
from temporal_threads.runtime.gates import ReplayGate


class ItemSource:
    """The reader of a fan-out's input, which comes in pages from a loader or from the caller.

    It owns the state's ``loaded``, ``exhausted``, ``cursor`` and ``seen``.
    """

    def __init__(
        self,
        state: FanOutState,
        backlog: Backlog,
        activities: RunningActivities,
        sizes: PayloadSizes,
    ) -> None:
        self._state = state
        self._job = state.job
        self._backlog = backlog
        self._activities = activities
        self._sizes = sizes
        self.loading = False
        """Whether the loader has been started, and its page has not been handled yet."""

    @property
    def has_loader(self) -> bool:
        """Whether a loader reads the items. If not, they have to be asked of the caller."""
        return self._job.HasField("loader")

    @property
    def can_read(self) -> bool:
        """Whether the input has more pages, and the loader is not already reading one."""
        return not self._state.exhausted and not self.loading

    def load_page(self) -> None:
        """Start the loader on the next page."""
        loader, cursor = self._job.loader, self._state.cursor
        args = [values.raw(cursor) if cursor else None, self._job.page_size]
        args += map(values.raw, values.unpack(loader.args))
        options = start_options.first_attempt(loader)
        self._activities.start(loader.activity, args, options, self._on_loader_end)
        self.loading = True

    def add_page(self, page: ItemPage) -> None:
        """Give the items of ``page`` their indexes, and add them to the backlog."""
        items = values.unpack(page.items)
        self._backlog.add(ItemRange.starting_at(self._state.loaded, items))
        self._state.loaded += len(items)
        self._state.exhausted |= page.last

    def _on_loader_end(self, activity: asyncio.Future[RawValue]) -> None:
        self.loading = False
        try:
            page = wire.decode(activity.result(), ItemPage)
        except ActivityError as error:
            raise_if_fatal(error, f"the page from item {self._state.loaded} on")
            raise_if_unregistered(error)
            raise
        except ValueError:
            # A worker without the plugin returns the user's ``Page``, which may not even parse.
            page = ItemPage()
        if not page.packed:
            raise ThreadsError(
                f"the worker that ran {self._job.loader.activity}() needs the plugin too: pass "
                "plugins=[ThreadsPlugin()] to its Client.connect()",
                non_retryable=True,
            )
        self._refuse_if_repeated(page)
        self._state.cursor = page.cursor
        self.add_page(page)

    def _refuse_if_repeated(self, page: ItemPage) -> None:
        """Raise ``ThreadsError`` if the loader has given these items and this cursor before.

        The cursor alone proves nothing. A scroll API keeps one cursor for all its pages, and a
        loader that polls returns its cursor with an empty page.
        """
        state = self._state
        repeated = page.items and record_page(state.seen, page, self._sizes.seen_pages)
        if repeated and ReplayGate.FAN_OUT.is_open():
            raise ThreadsError(
                f"{self._job.loader.activity}() has returned the same items and the same "
                f"next_cursor again, after {state.loaded:,} items: have it advance its cursor, "
                "and give None as the next_cursor of its last page",
                non_retryable=True,
            )
