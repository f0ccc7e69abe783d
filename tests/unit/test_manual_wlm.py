"""Manual queues on a virtual clock: routing, slots, memory, timeouts and hops as in Redshift."""

import pytest

from pgwlm.sql.classify import classify
from pgwlm.sql.statement import USER_FUNCTION
from pgwlm.wlm.queues.router import Router
from pgwlm.wlm.queues.selectors import Identity
from tests.unit.policies import policy, rule
from tests.unit.virtual_server import VirtualServer

GB = 1 << 30
LABELLED = {"query_group": "x"}


def queue(name, slots, more="", label=None):
    selector = f"query_group = '{label}'" if label else ""
    return f"[[queue]]\nname = '{name}'\nquery_concurrency = {slots}\n{selector}\n{more}\n"


def sleeper(server, sql="t", seconds=60, **traits):
    return server.submit(sql, seconds, processes=0, **traits)


def running(jobs):
    return [job for job in jobs if job.running]


def routed(document, roles=(), label="", superuser=False):
    who = Identity(frozenset(roles), superuser, query_group=label)
    return Router(policy(document)).route(who, classify(b"TABLE t"), b"TABLE t").queue.name


@pytest.mark.parametrize(
    ("roles", "label", "superuser", "expected"),
    [
        ([], "", True, "Default queue"),
        ([], "superuser", True, "superuser"),
        ([], "superuser", False, "Default queue"),
        (["writers"], "", False, "Queue 1"),
        (["ops"], "weekly", False, "Queue 1"),
        ([], "daily", False, "Queue 2"),
        (["finance"], "daily", False, "Queue 2"),
        (["finance"], "", False, "Queue 3"),
        ([], "unlisted", False, "Default queue"),
    ],
)
def test_the_first_queue_that_matches_in_any_way_wins(roles, label, superuser, expected):
    document = [
        {"user_role": ["writers"], "user_group": ["ops"], "query_concurrency": 5},
        {"query_group": ["daily"], "query_concurrency": 5},
        {"user_group": ["finance"], "query_group": ["weekly"], "query_concurrency": 5},
        {"query_concurrency": 5},
    ]
    assert routed(document, roles, label, superuser) == expected


@pytest.mark.parametrize(
    ("wild_card", "matching"), [(1, ["bi_a", "BI_b", "bi_*", "etl11"]), (0, ["bi_*"])]
)
def test_wildcards_count_only_with_their_flag(wild_card, matching):
    document = [{"user_group": ["bi_*", "etl?1"], "user_group_wild_card": wild_card}, {}]
    names = ["bi_a", "BI_b", "bi_*", "xbi_a", "etl11", "etl12", "etl1"]
    assert [name for name in names if routed(document, [name]) == "Queue 1"] == matching


def test_a_slot_count_takes_slots_and_their_memory_and_is_not_overtaken():
    server = VirtualServer(queue("q", 5, "memory_percent_to_use = 50"), memory="100GB")
    three = {"wlm_query_slot_count": "3"}
    wide = sleeper(server, settings=three)
    narrow = [sleeper(server) for _ in range(2)]
    second_wide, last = sleeper(server, settings=three), sleeper(server)
    assert [job.query.run.memory // GB for job in (wide, *narrow)] == [30, 10, 10]
    narrow[0].end()
    assert second_wide.waiting and last.waiting
    wide.end()
    assert second_wide.running and last.running
    assert sleeper(server, settings={"wlm_query_slot_count": "6"}).verdict.sqlstate == "22023"
    server.check_books()


def test_a_resize_adds_a_slot_only_when_its_memory_is_free():
    server = VirtualServer(queue("q", 4, "memory_percent_to_use = 40"), memory="100GB")
    old = [sleeper(server) for _ in range(4)]
    new = [sleeper(server) for _ in range(4)]
    server.reload(queue("q", 3, "memory_percent_to_use = 60"))
    started = [len(running(new))]
    for job in old:
        job.end()
        started.append(len(running(new)))
        server.check_books()
    assert started == [0, 0, 1, 2, 3]
    assert {job.query.run.memory // GB for job in old} == {10}
    assert {job.query.run.memory // GB for job in running(new)} == {20}


def test_more_slots_in_the_same_memory_wait_for_it():
    server = VirtualServer(queue("q", 2), memory="8GB")
    old = [sleeper(server) for _ in range(2)]
    new = [sleeper(server) for _ in range(4)]
    server.reload(queue("q", 4))
    assert not running(new)
    old[0].end()
    assert len(running(new)) == 2


@pytest.mark.parametrize(("percent", "budgets"), [(80, [60, 40]), (100, [50, 50])])
def test_only_unassigned_memory_is_lent_to_a_statement_that_spilled(percent, budgets):
    server = VirtualServer(queue("q", 2, f"memory_percent_to_use = {percent}"), memory="100GB")
    first = sleeper(server, "sorted", 1)
    spill = {"query_temp_blocks_to_disk": 9.0}
    server.manager.apply_sample(first.query, first.query.attempt, spill, 1.0, server.now)
    server.run_until(lambda: first.ended_at)
    for _ in range(2):  # a loan comes back
        jobs = [sleeper(server, "sorted") for _ in range(2)]
        assert [job.query.run.memory // GB for job in running(jobs)] == budgets
        for job in jobs:
            job.end()
        server.check_books()


def test_a_statement_that_hops_with_a_large_budget_takes_only_its_slot():
    hop = rule(action="hop", more="hop_to = 'small'")
    large = queue("large", 1, f"memory_percent_to_use = 80{hop}", "x")
    server = VirtualServer(large + queue("small", 4), memory="100GB")
    hopped = sleeper(server, settings=LABELLED)
    server.run_until(lambda: hopped.query.queue_name == "small")
    assert len(running([sleeper(server) for _ in range(4)])) == 3
    server.check_books()


def test_a_pending_hop_ends_when_its_target_is_removed():
    first = queue("first", 1, rule(action="hop", more="hop_to = 'gone'"), "x")
    server = VirtualServer(first + queue("gone", 1))
    hopping = sleeper(server, settings=LABELLED, plain=False)
    sleeper(server)
    server.run(1.5)
    server.reload(queue("first", 1, label="x") + queue("rest", 1))
    assert hopping.query.queue_name == "first"
    server.check_books()


READ, CREATE = "SELECT * FROM t", "CREATE TABLE u AS SELECT * FROM t"
MAINTENANCE = ["COPY t FROM STDIN", "ALTER TABLE t ADD n int", "ANALYZE t", "VACUUM t"]
WRITES = ["INSERT INTO t VALUES (1)", "UPDATE t SET n = 1", "DELETE FROM t", "COPY t TO STDOUT"]


def fate(trigger, target, sql, plain=True, rows=0, purity=None):
    """What has become of a statement past its limit, if the next queue is free, full or absent."""
    limit = "max_execution_time = 1000" if trigger == "timeout" else rule(action="hop")
    second = "" if target == "absent" else queue("second", 1, "user_group = 'other'", "x")
    server = VirtualServer(queue("first", 1, limit, "x") + second + queue("rest", 1))
    if target == "full":
        sleeper(server, user="other")
    job = sleeper(server, sql, settings=LABELLED, plain=plain and "COPY" not in sql)
    job.query.run.count(rows, 0)
    job.plain = job.plain and not rows
    if purity is not None:
        job.query.set_purity(purity)
    server.run(1.5)
    server.check_books()
    if job.verdict is not None:
        return job.verdict.sqlstate
    return f"{'runs' if job.running else 'waits'} in {job.query.queue_name}"


@pytest.mark.parametrize("trigger", ["timeout", "rule"])
@pytest.mark.parametrize("sql", [READ, CREATE])
def test_a_read_is_reassigned_else_restarted_and_never_falls_to_the_default(trigger, sql):
    assert fate(trigger, "free", sql) == "runs in second"
    assert fate(trigger, "full", sql) == "waits in second"
    assert fate(trigger, "absent", sql) == "57014"
    assert fate(trigger, "free", sql, plain=False) == "runs in second"
    assert fate(trigger, "full", sql, plain=False) == "runs in first"


@pytest.mark.parametrize("sql", WRITES)
def test_a_write_or_an_export_times_out_but_is_reassigned_by_a_rule(sql):
    assert fate("timeout", "free", sql) == "57014"
    assert fate("rule", "free", sql) == "runs in second"
    assert fate("rule", "full", sql) == "runs in first"


def test_the_timeout_cancels_a_function_and_spares_a_read_that_is_returning():
    assert fate("timeout", "free", READ, purity=USER_FUNCTION) == "57014"
    assert fate("timeout", "absent", READ, rows=1) == "runs in first"
    assert fate("rule", "free", READ, rows=1) == "runs in second"


@pytest.mark.parametrize("sql", MAINTENANCE)
def test_loads_and_maintenance_are_never_cancelled(sql):
    assert fate("timeout", "free", sql) == "runs in first"
    assert fate("rule", "absent", sql) == "runs in first"
    assert fate("rule", "free", sql) == "runs in second"


def test_the_timeout_does_not_count_the_wait():
    server = VirtualServer(queue("q", 1, "max_execution_time = 1000"))
    jobs = [sleeper(server, seconds=0.8) for _ in range(3)]
    server.run_until(lambda: jobs[-1].ended_at)
    assert [job.verdict for job in jobs] == [None] * 3


@pytest.mark.parametrize(
    "send",
    [
        lambda server, who: sleeper(server, seconds=0.1, user=who),
        lambda server, who: sleeper(server, f"-- Metabase:: userID: {who}\n{READ}", 0.1),
    ],
    ids=["logins", "one shared login"],
)
def test_users_take_turns(send):
    server = VirtualServer(queue("q", 1))
    sleeper(server, seconds=0.1)
    jobs = [(who, send(server, who)) for who in "aaaabbc"]
    server.run_until(lambda: all(job.ended_at for _, job in jobs))
    order = sorted(jobs, key=lambda each: each[1].starts[0])
    assert "".join(who for who, _ in order) == "abcabaa"


def test_a_user_at_their_cap_waits_and_holds_nobody_up():
    server = VirtualServer(queue("q", 4, "user_concurrency = 2"))
    greedy = [sleeper(server, user="a") for _ in range(4)]
    others = [sleeper(server, user=who) for who in "bcd"]
    assert running(greedy + others) == greedy[:2] + others[:2]
    others[0].end()
    assert running(greedy + others) == greedy[:2] + others[1:]
    greedy[0].end()
    assert running(greedy) == greedy[1:3]
    server.reload(queue("q", 9))
    assert running(greedy) == greedy[1:]
    server.check_books()


def test_a_cap_that_a_reload_brings_counts_what_already_runs():
    server = VirtualServer(queue("q", 4))
    before = [sleeper(server) for _ in range(2)]
    server.reload(queue("q", 4, "user_concurrency = 2"))
    third = sleeper(server)
    assert third.waiting
    before[0].end()
    assert third.running
    server.check_books()
