"""What ``lock run`` asks for: its resources and options, checked and made into one request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from temporalio.client import Client

from temporal_threads import LeaseGroup, Mutex, RateLimit, ResourcePool, Semaphore, lock_all
from temporal_threads.cli.errors import UsageError
from temporal_threads.cli.lock_options import parse_labels, parse_rate
from temporal_threads.locks.lease import Acquisition, Lease
from temporal_threads.locks.protocol import Address
from temporal_threads.locks.protocol.terms import DEFAULT_PRIORITY, MAX_GROUP_SIZE


@dataclass(frozen=True, kw_only=True)
class RunRequest:
    """The locks of one ``lock run``. The fields are its arguments and options, as typed."""

    namespace: str
    resources: Sequence[str]
    pool: bool
    labels: Sequence[str]
    members: Sequence[str]
    same: Sequence[str]
    permits: Sequence[str]
    rates: Sequence[str]
    bursts: Sequence[str]
    counts: Sequence[str]
    shared: bool
    shared_for: Sequence[str]
    lease_seconds: float | None
    terms: Mapping[str, Any]
    """The keyword arguments that every kind of lock takes."""

    def check(self) -> None:
        """Raise ``UsageError`` unless the options make a request that could be granted."""
        for what, names in (("NAMESPACE", [self.namespace]), ("RESOURCE", self.resources)):
            if not all(name.strip() for name in names):
                raise UsageError(f"{what} is empty: if it comes from a variable, set that variable")
        if self.pool:
            self._check_for_pool()
        else:
            self._check_for_others()
        try:
            # This only checks the terms, because a request is not sent until it is awaited.
            if self.addresses:
                self.make(None).take_over()
            for limit, count in self.takes(None):
                limit._request_for(count, DEFAULT_PRIORITY)
        except ValueError as error:
            raise UsageError(str(error)) from None

    @property
    def addresses(self) -> list[Address]:
        """The locks that are held while the command runs, which rate limits are not."""
        if self.pool:
            return [Address("pool", self.namespace, name) for name in self.resources]
        permits = self._numbers(self.permits, "--permits")
        return [
            Address("semaphore" if name in permits else "mutex", self.namespace, name)
            for name in self.resources
            if name not in self._texts(self.rates, "--rate")
        ]

    def takes(self, client: Client | None) -> list[tuple[RateLimit, int]]:
        """Give each rate limit, with the number of tokens to take from it."""
        bursts, counts = (
            self._numbers(self.bursts, "--burst"),
            self._numbers(self.counts, "--count"),
        )
        takes = []
        for name, text in self._texts(self.rates, "--rate").items():
            (rate, per), burst = parse_rate(text), bursts.get(name)
            limit = RateLimit(self.namespace, name, rate=rate, per=per, burst=burst, client=client)
            takes.append((limit, counts.get(name, 1)))
        return takes

    @property
    def wants(self) -> list[dict[str, str]]:
        """The labels of each member that a pool is asked for."""
        if self.members:
            own = (text.split(",") if text else [] for text in self.members)
            return [parse_labels([*self.labels, *each], "--member") for each in own]
        count = self._numbers(self.counts, "--count").get(self.resources[0], 1)
        return [parse_labels(list(self.labels))] * count

    def make(self, client: Client | None) -> Acquisition[Lease] | Acquisition[LeaseGroup]:
        if not self.pool:
            requests: list[Acquisition[Lease]] = []
            try:
                for address in self.addresses:
                    requests.append(self._for_one(address, client))
            except ValueError:
                # Otherwise each of these would warn that it was never awaited.
                for request in requests:
                    request.take_over()
                raise
            return lock_all(*requests) if len(requests) > 1 else requests[0]
        pool, wants = ResourcePool(self.namespace, self.resources[0], client=client), self.wants
        if len(wants) > 1:
            return pool.acquire_all(wants, self.lease_seconds, same=self.same, **self.terms)
        return pool.acquire(self.lease_seconds, labels=wants[0], **self.terms)

    def _for_one(self, address: Address, client: Client | None) -> Acquisition[Lease]:
        name = address.resource
        if address.kind == "mutex":
            mutex, shared = Mutex(self.namespace, client=client), name in self.shared_for
            return mutex.lock(name, self.lease_seconds, shared=self.shared or shared, **self.terms)
        return Semaphore(self.namespace, client=client).acquire(
            name,
            self.lease_seconds,
            permits=self._numbers(self.permits, "--permits")[name],
            count=self._numbers(self.counts, "--count").get(name, 1),
            **self.terms,
        )

    def _check_for_pool(self) -> None:
        if self.permits:
            raise UsageError("give --pool or --permits, not both")
        if self.rates or self.bursts:
            raise UsageError("--pool takes one pool: for a rate limit too, nest another `lock run`")
        if self.shared or self.shared_for:
            raise UsageError("a pool has no shared mode: name one member, and leave out --pool")
        if len(self.resources) > 1:
            raise UsageError("--pool takes one pool: for several members, add --member or --count")
        if self.members and self.counts:
            raise UsageError("give --member or --count, not both")
        if not all(0 < n <= MAX_GROUP_SIZE for n in self._numbers(self.counts, "--count").values()):
            raise UsageError(f"with --pool, --count is from 1 to {MAX_GROUP_SIZE}")
        if self.same and len(self.wants) == 1:
            raise UsageError("--same compares several members: add --count, or repeat --member")

    def _check_for_others(self) -> None:
        of_pools = {"--label": self.labels, "--member": self.members, "--same": self.same}
        for option, given in of_pools.items():
            if given:
                raise UsageError(f"{option} chooses among a pool's members: add --pool")
        for index, name in enumerate(self.resources):
            if name in self.resources[:index]:
                raise UsageError(f"{name!r} is named twice: for more permits, use --count")
        semaphores = self._numbers(self.permits, "--permits").keys()
        rates = self._texts(self.rates, "--rate").keys()
        if rates & semaphores:
            raise UsageError(
                "no resource has both --rate and --permits: name each, as in RESOURCE=N"
            )
        if not self._numbers(self.bursts, "--burst").keys() <= rates:
            raise UsageError("--burst is for a rate limit: add --rate, or use --burst RESOURCE=N")
        if not self._numbers(self.counts, "--count").keys() <= semaphores | rates:
            raise UsageError(
                "--count is for a semaphore or a pool: add --permits or --pool, or name the "
                "semaphore, as in --count RESOURCE=2"
            )
        mutexes = set(self.resources) - semaphores - rates
        if (self.shared and not mutexes) or not mutexes.issuperset(self.shared_for):
            raise UsageError("only a mutex that is among the resources can be shared")

    def _numbers(self, texts: Sequence[str], option: str) -> dict[str, int]:
        """Parse values that are each RESOURCE=N, or a bare N for every other resource."""
        for text in texts:
            try:
                int(text.rpartition("=")[2])
            except ValueError:
                raise UsageError(f"{option} takes N or RESOURCE=N, not {text!r}") from None
        return {name: int(text) for name, text in self._texts(texts, option).items()}

    def _texts(self, texts: Sequence[str], option: str) -> dict[str, str]:
        """Give each resource's value, from RESOURCE=VALUE or else from a bare VALUE."""
        values: dict[str, str] = {}
        for text in sorted(texts, key=lambda text: "=" in text):
            name, equals, value = text.rpartition("=")
            if equals and name not in self.resources:
                raise UsageError(f"{option} names {name!r}, which is not among the resources")
            values |= dict.fromkeys([name] if equals else self.resources, value)
        return values
