"""Metrics of concurrency scaling and the result cache."""

from pgwlm.session.result_cache import ResultCache
from pgwlm.web.metrics import Metrics
from pgwlm.wlm.admission.scaling import Scaling


def add_detour_metrics(metrics: Metrics, scaling: Scaling, cache: ResultCache) -> None:
    metrics.gauge(
        "pgwlm_replica_running",
        "Slots in use on replicas.",
        lambda: sum(sum(replica.in_use.values()) for replica in scaling.replicas),
    )
    metrics.counter(
        "pgwlm_replica_queries_total", "Statements started on a replica.", lambda: scaling.served
    )
    metrics.counter(
        "pgwlm_replica_returns_total",
        "Statements that a replica failed, and that went back to their queue.",
        lambda: scaling.returned,
    )
    metrics.counter(
        "pgwlm_replica_lags_total",
        "Times that a replica did not catch up in time.",
        lambda: scaling.lagged,
    )
    metrics.counter("pgwlm_cache_hits_total", "Results served from the cache.", lambda: cache.hits)
    metrics.counter(
        "pgwlm_cache_misses_total", "Cacheable statements that had to run.", lambda: cache.misses
    )
    metrics.gauge("pgwlm_cache_bytes", "Memory that the cache holds.", lambda: cache.size)
