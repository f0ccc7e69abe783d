"""The sums behind the console: percentiles, the last hour, who is busy and who blocks whom."""

import asyncio
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from pgwlm.policy.durations import duration
from pgwlm.policy.model import Queue
from pgwlm.sql.statement import Statement
from pgwlm.web.history import STEP_SECONDS, STEPS, History, Point
from pgwlm.web.metrics import Metrics
from pgwlm.web.usage import WINDOW_SECONDS, Usage, Who
from pgwlm.wlm.delays import lock_heads
from pgwlm.wlm.query import Client, Owner, Query
from pgwlm.wlm.queues.histogram import PUBLISHED, Histogram
from pgwlm.wlm.queues.queue import QueueState
from pgwlm.wlm.queues.router import UNROUTED, Route
from pgwlm.wlm.ticket import RUNNING, WAITING, Ticket
from pgwlm.wlm.totals import Totals


def statement(pid=1, user="ann", state=RUNNING, blocked_by=()):
    query = Query(Client(Owner(), pid, user, "db", ""), Statement(), b"", 0.0)
    query.assign(Route(UNROUTED.routes, QueueState(Queue("q"), 6, False), ""), 1.0)
    query.ticket, query.run.blocked_by = Ticket(state), blocked_by
    return query


def histogram_of(values):
    histogram = Histogram()
    for value in values:
        histogram.add(value)
    return histogram


@pytest.mark.parametrize(
    ("values", "share", "expected"),
    [
        ([], 0.95, None),
        ([0.0] * 100, 0.95, 0.0),
        ([31.0], 0.95, 31.0),
        ([0.75] * 100, 0.5, 0.75),
        ([0.0] * 90 + [8.0] * 10, 0.95, 8.0),
        ([9000.0] * 3, 0.5, 9000.0),
        ([1.1] * 50, 0.95, 1.1),
        ([61.0] * 50, 0.95, 61.0),
    ],
)
def test_percentiles(values, share, expected):
    assert histogram_of(values).quantile(share) == expected


@given(st.lists(st.floats(0.0011, 86_400), min_size=1, max_size=200), st.sampled_from([0.5, 0.95]))
def test_a_percentile_is_within_5_percent_and_never_above_the_longest(values, share):
    histogram, exact = histogram_of(values), sorted(values)[math.ceil(share * len(values)) - 1]
    assert histogram.quantile(share) == pytest.approx(exact, rel=0.05)
    assert histogram.quantile(share) <= max(values) + 1e-6
    under = [sum(value <= bound for value in values) for bound in [*PUBLISHED, math.inf]]
    assert histogram.published() == under


def test_the_first_release_s_buckets_are_still_published():
    first = {0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300}
    assert first | {900, 3600} <= set(PUBLISHED)


def test_each_point_covers_a_minute_and_an_hour_of_them_is_kept():
    queue, history = QueueState(Queue("q"), 6, False), History(0.0)
    queue.wait_seconds.add(2.0)
    assert history.last_minute(queue, 5.0).ended == 1
    for step in range(1, 8):
        history.record([queue], float(step * STEP_SECONDS))
    assert history.points(queue)[-2:] == [
        Point(60.0, 60.0, 1, 2.0, 2.0, None, None),
        Point(70.0, 60.0, 0, None, None, None, None),
    ]

    for step in range(8, STEPS + 100):
        history.record([queue], float(step * STEP_SECONDS))
    points = history.points(queue)
    assert points[-1].time - points[0].time == 3600 - STEP_SECONDS


def test_a_queue_that_was_removed_and_put_back_starts_afresh():
    old, history = QueueState(Queue("q"), 6, False), History(0.0)
    old.wait_seconds.add(2.0)
    history.record([old], 10.0)
    new = QueueState(Queue("q"), 6, False)
    history.record([new], 20.0)
    assert [point.ended for point in history.points(new)] == [0]


def test_usage_counts_recent_work_however_brief_but_not_waiting():
    usage, totals = Usage(), Totals()
    idle = [statement(state=WAITING), statement(blocked_by=(7,))]
    usage.look([statement(user="etl"), statement(user="etl"), statement(), *idle], totals, 9.0)
    for _ in range(100):
        quick = statement(user="web")
        quick.run.seconds = 0.005
        totals.add(quick, 9.5)
    usage.look([statement(user="etl"), *idle], totals, 10.0)
    expected = {Who("etl", "q"): 1.5, Who("ann", "q"): 0.5, Who("web", "q"): 0.25}
    assert usage.averages() == pytest.approx(expected)
    for _ in range(WINDOW_SECONDS):
        usage.look([statement()], totals, 11.0)
    assert usage.averages() == {Who("ann", "q"): 1.0}


def test_a_chain_of_lock_waits_is_charged_to_all_its_heads():
    waits = {5: (9,), 4: (3,), 3: (2,), 2: (1, 8), 6: (7,), 7: (6,)}
    assert lock_heads(waits) == {5: [9], 4: [1, 8], 3: [1, 8], 2: [1, 8], 6: [7], 7: [6]}


def test_durations():
    expected = {
        0: "0 ms",
        0.0042: "4.2 ms",
        0.9999: "1.0 s",
        42.4: "42 s",
        59.9: "1 min 0 s",
        7380: "2 h 3 min",
    }
    assert {seconds: duration(seconds) for seconds in expected} == expected


def test_a_large_family_is_one_family_and_any_label_stays_text():
    values = {f'q"{number}\n\\': float(number) for number in range(175)}
    metrics = Metrics()
    metrics.counter("wide_total", "Wide.", lambda: values, "queue")
    metrics.gauge("pair", "Two labels.", lambda: {("x", "y"): True}, "a", "b")
    page = asyncio.run(metrics.page()).decode()
    families = {family.name: family for family in text_string_to_metric_families(page)}
    assert {each.labels["queue"]: each.value for each in families["wide"].samples} == values
    assert page.count("# TYPE wide_total") == 1
    assert 'pair{a="x",b="y"} 1.0' in page
