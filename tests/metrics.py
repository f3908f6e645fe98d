"""Reading a server's Prometheus metrics, to count the calls that it was sent.

::

    async with DevServer(dynamic_config={"frontend.namespaceRPS": 30}) as server:
        before = await read_metrics(server)
        ...
        during = await read_metrics(server) - before
        assert during.calls("ListWorkflowExecutions") == 0

The server publishes its counters once a second, which ``read_metrics`` waits for.
"""

import asyncio
import re
import urllib.request
from collections import Counter

from temporalio.api.workflowservice.v1 import GetClusterInfoRequest
from temporalio.service import ConnectConfig, ServiceClient

_SAMPLE = re.compile(r"^(\w+)(?:\{(.*)\})? (\S+)$", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_MARKER = "GetClusterInfo"


class Metrics:
    """The value of every series at one moment. Subtracting an earlier one gives the growth.

    In the values of labels, the server writes ``_`` for each character that is not alphanumeric.
    """

    def __init__(self, series):
        self._series = series

    def __sub__(self, earlier):
        return Metrics({key: v - earlier._series.get(key, 0) for key, v in self._series.items()})

    def by(self, label, name, **labels):
        """Sum the series called ``name`` that have ``labels``, for each value of ``label``."""
        sums = Counter()
        for (series_name, series_labels), value in self._series.items():
            if series_name == name and value and series_labels >= labels.items():
                sums[dict(series_labels).get(label)] += value
        return sums

    def total(self, name, **labels):
        """Sum the series called ``name`` that have ``labels``."""
        return self.by(None, name, **labels).total()

    def calls_by_operation(self, namespace="default"):
        """Count the calls that the frontend got for a namespace, refused ones included."""
        labels = {"service_name": "frontend", "namespace": re.sub(r"\W", "_", namespace)}
        return self.by("operation", "service_requests", **labels)

    def calls(self, operation, namespace="default"):
        """Count the calls of one operation, such as ``DescribeWorkflowExecution``."""
        return self.calls_by_operation(namespace)[operation]


async def read_metrics(server):
    """Return the metrics of a ``DevServer``, with every call that was made before this one.

    It makes a call that nothing else makes, and reads until the server has counted that. One more
    such round makes sure that the server was not halfway through publishing.
    """

    def markers(metrics):
        return metrics.total("service_requests", service_name="frontend", operation=_MARKER)

    client = await ServiceClient.connect(ConnectConfig(target_host=server.address))
    metrics = await asyncio.to_thread(_scrape, server.metrics_url)
    for _ in range(2):
        counted = markers(metrics)
        await client.workflow_service.get_cluster_info(GetClusterInfoRequest(), retry=True)
        while markers(metrics) == counted:
            await asyncio.sleep(0.25)
            metrics = await asyncio.to_thread(_scrape, server.metrics_url)
    return metrics


def _scrape(url):
    with _DIRECT.open(url) as page:
        text = page.read().decode()
    return Metrics(
        {
            (name, frozenset(_LABEL.findall(labels))): float(value)
            for name, labels, value in _SAMPLE.findall(text)
            if not name.endswith("_bucket")
        }
    )
