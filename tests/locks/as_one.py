"""Lets code that is written for one lease use a request for several."""

import asyncio


class AsOneRequest:
    """A request of ``lock_all`` or ``acquire_all``, which gives an ``AsOneLease``."""

    def __init__(self, request):
        self._request = request

    def __await__(self):
        return AsOneLease((yield from self._request.__await__()))

    async def __aenter__(self):
        return AsOneLease(await self._request.__aenter__())

    async def __aexit__(self, *error):
        return await self._request.__aexit__(*error)


class AsOneLease:
    """Has the attributes of the first of several leases, and acts on them all."""

    def __init__(self, leases):
        self._leases = leases

    def __getattr__(self, name):
        return getattr(self._leases[0], name)

    async def extend(self, duration):
        for outcome in await asyncio.gather(
            *(lease.extend(duration) for lease in self._leases), return_exceptions=True
        ):
            if outcome is not None:
                raise outcome

    async def unlock(self):
        await self._leases.unlock()

    async def __aenter__(self):
        await self._leases.__aenter__()
        return self

    async def __aexit__(self, *error):
        return await self._leases.__aexit__(*error)
