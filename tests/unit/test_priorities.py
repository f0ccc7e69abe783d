"""Priorities, fairness and the scheduler's books, on a virtual clock."""

import sys
from contextlib import suppress
from random import Random
from statistics import fmean

import pytest

from pgwlm.policy.model import PRIORITIES
from pgwlm.wlm import interventions
from pgwlm.wlm.query import CANCELLED, COMPLETED
from pgwlm.wlm.ticket import PARKED
from tests.unit.virtual_server import VirtualServer, ended

LEVELS = ("highest", "normal", "lowest")
BY_PRIORITY = "".join(
    f'[[queue]]\nname = "{name}"\nuser_group = ["{name}"]\npriority = "{name}"\n' for name in LEVELS
)
ONE_MANUAL_QUEUE = '[[queue]]\nname = "q"\nquery_concurrency = 2\nmax_priority = "highest"\n'


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("policy", [BY_PRIORITY, ONE_MANUAL_QUEUE], ids=["automatic", "manual"])
def test_higher_priority_waits_less_and_nobody_starves(policy, seed):
    server, random = VirtualServer(policy), Random(seed)
    floods = [
        server.flood(
            clients, "t", lambda: random.uniform(0.5, 1.5), user=name, settings={"priority": name}
        )
        for name, clients in zip(LEVELS, (6, 2, 2), strict=True)
    ]
    server.run(250)
    waits = [fmean(job.query.waited for job in ended(jobs)) for jobs in floods]
    assert 2 * waits[0] < waits[1] < waits[2] / 1.2
    lowest_share = 2 * 0.25 / (6 * 4 + 2 * 1 + 2 * 0.25)
    assert max(job.response for jobs in floods for job in jobs) < 2 * 1.5 / lowest_share


def test_one_users_backlog_does_not_hold_up_another():
    server = VirtualServer()
    server.flood(200, "t", 1, user="greedy")
    server.run(5)
    assert server.complete("t", 1, user="modest").response < 3


def test_a_long_plain_read_is_restarted_for_a_higher_priority_only_once():
    server = VirtualServer(BY_PRIORITY)
    older = server.submit("long", 30, user="lowest")
    server.run(2)
    younger = server.submit("long", 30, user="lowest")
    server.run(2)
    assert server.complete("urgent", 20, user="highest").response < 21.5
    assert (len(older.starts), len(younger.starts)) == (1, 2)
    server.flood(4, "urgent", 20, user="highest")
    server.run_until(lambda: younger.ended_at and older.ended_at)
    assert (len(younger.starts), younger.query.outcome) == (2, COMPLETED)


@pytest.mark.parametrize(
    "running",
    [
        {"name": "UPDATE t SET a = 1", "user": "lowest"},
        {"name": "volatile", "user": "lowest", "plain": False},
        {"name": "peer", "user": "highest"},
        {"name": "nearly_done", "user": "lowest", "seconds": 7},
    ],
    ids=lambda running: running["name"],
)
def test_what_is_never_restarted_for_a_higher_priority(running):
    server = VirtualServer(BY_PRIORITY)
    server.complete("nearly_done", 7)
    jobs = [server.submit(**{"seconds": 30, **running}) for _ in range(2)]
    server.run(5)
    server.complete("urgent", 20, user="highest")
    assert [len(job.starts) for job in jobs] == [1, 1]


def test_a_critical_statement_starts_even_if_nothing_can_be_restarted():
    server = VirtualServer()
    server.flood(2, "UPDATE t SET a = 1", 30)
    jobs = [server.submit("report", 30) for _ in range(2)]
    for job in jobs:
        interventions.set_query_priority(
            server.manager, job.query, PRIORITIES["critical"], server.now
        )
    server.run(0.5)
    assert [job.running for job in jobs] == [True, False]


def test_a_statement_whose_priority_has_decayed_gives_way_to_a_new_one():
    decay = "priority_adjustment_factor = 0.5\npriority_adjustment_time = 2\nmin_priority = 0.25"
    server = VirtualServer(f'[[queue]]\nqueue_type = "auto"\n{decay}')
    jobs = [server.submit("long", 60) for _ in range(2)]
    seen = []
    for _ in range(4):
        server.run(1.1)
        seen.append(jobs[0].query.priority)
        server.run(0.9)
    assert seen == [1, 0.5, 0.25, 0.25]
    assert server.complete("fresh", 10).response < 11.5


POLICIES = [
    "",
    BY_PRIORITY,
    ONE_MANUAL_QUEUE,
    """
    short_query_queue = true
    [[queue]]
    name = "highest"
    user_group = ["highest"]
    query_concurrency = 2
    user_concurrency = 1
    memory_percent_to_use = 30
    [[queue.rules]]
    rule_name = "onward"
    predicate = ["query_execution_time > 0.3"]
    action = "hop"
    hop_to = "normal"
    [[queue]]
    name = "normal"
    queue_type = "auto"
    user_concurrency = 2
    [[queue.rules]]
    rule_name = "demote"
    predicate = ["query_execution_time > 0.5"]
    action = "change_query_priority"
    value = "lowest"
    """,
    """
    [[queue]]
    name = "lowest"
    user_group = ["lowest"]
    query_concurrency = 1
    max_waiting = 5
    rules = [{ rule_name = "out", predicate = "query_priority < 1", action = "hop", hop_to = "q" }]
    [[queue]]
    name = "q"
    query_concurrency = 2
    max_queue_time = 2
    max_execution_time = 1500
    rules = [{ rule_name = "late", predicate = "query_queue_time > 1.5", action = "abort" }]
    """,
]


def something_happens(server, random, jobs):
    manager = server.manager
    live = [job for job in jobs if job.ended_at is None]
    job, queue = random.choice(live or [None]), random.choice(list(manager.queues))
    parked = [each for each in live if each.query.state == PARKED]
    roll = random.random()
    if parked and roll < 0.1:
        random.choice(parked).send()
    elif roll < 0.15 and job in server.running and not job.restarting:
        job.park()
    elif roll < 0.17 and job is not None and job.waiting:
        job.faulty = True
    elif roll < 0.19 and job in server.running:
        job.stalled = True
    elif roll < 0.21 and job is not None:
        manager.hurry(job.query, server.now)
    elif roll < 0.55 or job is None:
        jobs.append(
            server.submit(
                random.choice(["a", "b", "c", f"t{len(jobs)}", "UPDATE t SET a = 1", "SELECT 1"]),
                random.choice([0.005, 0.005, 0.005, 0.05, 0.2, 1, 3]),
                user=random.choice(LEVELS),
                settings=random.choice(
                    [{}, {}, {"priority": "low"}, {"wlm_query_slot_count": "2"}]
                ),
                mid_work=random.random() < 0.1,
                processes=random.choice([0, 1, 1, 3]),
                cost=random.choice([None, 0, 50]),
                plain=random.random() < 0.7,
            )
        )
    elif roll < 0.75:
        server.run(random.choice([0.01, 0.1, 0.6]))
    elif roll < 0.79:
        job.end(CANCELLED)
    elif roll < 0.82:
        interventions.cancel(manager, job.query, server.now)
    elif roll < 0.89:
        interventions.hop(manager, job.query, queue, server.now)
    elif roll < 0.92:
        interventions.set_query_priority(
            manager, job.query, random.choice(list(PRIORITIES.values())), server.now
        )
    elif roll < 0.95:
        interventions.pause(manager, queue, random.random() < 0.4, server.now)
    elif roll < 0.97:
        interventions.resize(manager, queue, random.randint(1, 4), server.now)
    elif roll < 0.98:
        server.sampling = random.random() < 0.7
    else:
        server.reload(random.choice(POLICIES))


@pytest.mark.parametrize("seed", range(40))
def test_nothing_leaks_whatever_happens(seed):
    random = Random(seed)
    server, jobs = VirtualServer(POLICIES[seed % len(POLICIES)], memory="1GB"), []
    for _ in range(300):
        with suppress(ValueError):  # an operator's action that came too late
            something_happens(server, random, jobs)
        server.check_books()
    for queue in server.manager.queues:
        interventions.pause(server.manager, queue, False, server.now)
    server.run_until(lambda: not server.manager.live)
    for job in jobs:
        if job.query.state == PARKED:
            job.end()
    server.run(0.2)
    assert not any(queue.in_use or queue.connections for queue in server.manager.queues.values())
    server.check_books()
    assert len(ended(jobs)) == len(jobs)
    for job in jobs:
        profile = job.query.profile
        assert profile is None or profile.overrunning == 0


CROWDS = {
    "many users": ("", lambda n: {"name": "heavy", "user": f"u{n}"}),
    "many fingerprints": ("", lambda n: {"name": f"t{n}"}),
    "manual": (ONE_MANUAL_QUEUE, lambda n: {"name": "heavy", "user": f"u{n % 50}"}),
    "a paused queue": (
        BY_PRIORITY,
        lambda n: {"name": f"SELECT * FROM t /* user='u{n}' */", "user": "highest"},
    ),
    "a user at its limit": (
        f"{ONE_MANUAL_QUEUE}user_concurrency = 1",
        lambda n: {"name": f"SELECT * FROM t /* user='u{n}' */", "user": "highest"},
    ),
}


def calls_per_decision(crowd, waiters):
    """Counts calls, which a busy machine doesn't change. A heap operation is one call."""
    policy, traits = CROWDS[crowd]
    server = VirtualServer(policy)
    if crowd == "a paused queue":
        interventions.pause(server.manager, "highest", True, server.now)
    for number in range(waiters):
        server.submit(seconds=1, **traits(number))
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    before = sys.getprofile()
    sys.setprofile(count)
    try:
        for number in range(200):
            server.submit("extra", 1, user="normal")
            server.submit(seconds=1, **traits(waiters + number))
            next(iter(server.running)).end(CANCELLED)
    finally:
        sys.setprofile(before)
    assert sum(queue.waiting for queue in server.manager.queues.values()) >= waiters - 2
    return calls


@pytest.mark.parametrize("crowd", CROWDS)
def test_a_decision_costs_no_more_than_a_logarithm_of_the_waiters(crowd):
    assert calls_per_decision(crowd, 10_000) <= 2 * calls_per_decision(crowd, 100)
