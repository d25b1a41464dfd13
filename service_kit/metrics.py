"""Prometheus metrics that do nothing, and import nothing, until a server calls `enable`.

Declare one at module level and give its labels by keyword:

    TOKENS = Counter("runtally_tokens_total", "Tokens recorded.", ["model", "leg"])
    TOKENS.inc(40, model="claude-sonnet-4-6", leg="input")
"""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

# Label values come from outside (model names), so those past this many count as "other".
MAX_LABEL_VALUES = 100

_declared: list["_Metric"] = []
_registry: Any = None
_refreshers: list[Callable[[], Awaitable[None]]] = []


class _Metric:
    _kind: ClassVar[str]

    def __init__(
        self, name: str, description: str, labels: Sequence[str] = (), **options: Any
    ) -> None:
        """The options are prometheus_client's, such as a histogram's `buckets`."""
        self._declaration = (name, description, tuple(labels))
        self._options = options
        self._values: dict[str, set[str]] = {label: set() for label in labels}
        self._live: Any = None
        _declared.append(self)
        if enabled():
            self._register()

    def _register(self) -> None:
        import prometheus_client

        kind = getattr(prometheus_client, self._kind)
        self._live = kind(*self._declaration, registry=_registry, **self._options)

    def _series(self, labels: dict[str, str]) -> Any:
        for label, value in labels.items():
            known = self._values[label]
            if len(known) < MAX_LABEL_VALUES:
                known.add(value)
            elif value not in known:
                labels[label] = "other"
        return self._live.labels(**labels) if labels else self._live


class Counter(_Metric):
    _kind = "Counter"

    def inc(self, amount: float = 1, /, **labels: str) -> None:
        if self._live is not None:
            self._series(labels).inc(amount)


class Gauge(_Metric):
    _kind = "Gauge"

    def set(self, value: float, /, **labels: str) -> None:
        if self._live is not None:
            self._series(labels).set(value)

    def clear(self) -> None:
        """Forget every series of a gauge with labels."""
        if self._live is not None:
            self._live.clear()
            self._values = {label: set() for label in self._values}

    def track(self, read: Callable[[], float], /, **labels: str) -> None:
        """Call `read` at each scrape, from another thread."""
        if self._live is not None:
            self._series(labels).set_function(read)


class Histogram(_Metric):
    _kind = "Histogram"

    def observe(self, seconds: float, /, **labels: str) -> None:
        if self._live is not None:
            self._series(labels).observe(seconds)


def enabled() -> bool:
    return _registry is not None


def enable() -> None:
    global _registry
    if enabled():
        return
    import prometheus_client

    _registry = prometheus_client.CollectorRegistry()
    prometheus_client.ProcessCollector(registry=_registry)
    for metric in _declared:
        metric._register()


@contextmanager
def before_each_scrape(refresher: Callable[[], Awaitable[None]]) -> Iterator[None]:
    """For gauges that are read from a database. `refresher` runs on the event loop."""
    _refreshers.append(refresher)
    try:
        yield
    finally:
        _refreshers.remove(refresher)


async def refresh() -> None:
    for refresher in list(_refreshers):
        await refresher()


def exposition() -> bytes:
    """Every metric, in Prometheus's text format."""
    from prometheus_client import generate_latest

    return generate_latest(_registry)
