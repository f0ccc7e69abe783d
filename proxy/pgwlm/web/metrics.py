"""The Prometheus page. Nothing is counted here: plain counters are read at each scrape."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Final

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from pgwlm.web.parts import Pacer
from pgwlm.wlm.queues.histogram import PUBLISHED, Histogram

# One number; or, for a metric with labels, a number for each label value or tuple of them.
Reading = float | Mapping[Any, float]

CONTENT_TYPE: Final = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS: Final = (*(str(float(bound)) for bound in PUBLISHED), "+Inf")
_SAMPLES_AT_ONCE: Final = 50


@dataclass(frozen=True, slots=True)
class _Piece(Collector):
    family: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.family]


class Metrics:
    """The metrics to publish. `read` is called on the event loop, so it must be quick."""

    def __init__(self) -> None:
        self._process = ProcessCollector(registry=None)
        self._readers: list[Callable[[], Metric]] = []

    def gauge(self, name: str, text: str, read: Callable[[], Reading], *labels: str) -> None:
        self._readers.append(lambda: _filled(GaugeMetricFamily(name, text, labels=labels), read()))

    def counter(self, name: str, text: str, read: Callable[[], Reading], *labels: str) -> None:
        self._readers.append(
            lambda: _filled(CounterMetricFamily(name, text, labels=labels), read())
        )

    def histogram(
        self, name: str, text: str, read: Callable[[], Mapping[str, Histogram]], label: str
    ) -> None:
        def collect() -> Metric:
            family = HistogramMetricFamily(name, text, labels=[label])
            for value, histogram in read().items():
                buckets = zip(_BUCKETS, histogram.published(), strict=True)
                family.add_metric([value], list(buckets), histogram.total)
            return family

        self._readers.append(collect)

    async def page(self) -> bytes:
        # In a thread: it lists the open files, which takes milliseconds with many clients.
        process = await asyncio.to_thread(self._process.collect)
        pacer = Pacer()
        pieces = []
        for family in itertools.chain((read() for read in self._readers), process):
            samples = family.samples
            for first in range(0, len(samples), _SAMPLES_AT_ONCE):
                await pacer.breathe()
                family.samples = samples[first : first + _SAMPLES_AT_ONCE]
                text = generate_latest(_Piece(family))
                # Only a family's first piece keeps the HELP and TYPE lines.
                pieces.append(text.split(b"\n", 2)[2] if first else text)
        return b"".join(pieces)


def _filled(family: GaugeMetricFamily | CounterMetricFamily, reading: Reading) -> Metric:
    if isinstance(reading, Mapping):
        for key, value in reading.items():
            family.add_metric((key,) if isinstance(key, str) else key, value)
    else:
        family.add_metric((), reading)
    return family
