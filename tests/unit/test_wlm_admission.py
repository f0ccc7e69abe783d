"""Ways past a full queue: a held lock, a kept slot, a stalled client, a replica, an operator."""

import pytest

from pgwlm.sql.classify import classify
from pgwlm.wlm import interventions, journal
from pgwlm.wlm.query import COMPLETED, Query
from tests.unit.policies import rule
from tests.unit.test_manual_wlm import queue, running, sleeper
from tests.unit.virtual_server import VirtualServer

WRITE = "DELETE FROM t"
OUTSIDER = 9999
REPLICA = "postgresql://replica/db"


def pid(job):
    return job.query.client.pid


def test_lock_holders_are_admitted_through_a_chain_and_one_at_a_time():
    server = VirtualServer(queue("q", 1))
    manager = server.manager
    blocked, bystander, near, far = jobs = [sleeper(server, WRITE) for _ in range(4)]
    blockers = {pid(blocked): (OUTSIDER,), OUTSIDER: (pid(near), pid(far))}
    for _ in range(2):
        manager.apply_blockers(blockers, server.now)
        assert running(jobs) == [blocked, near]
    assert manager.locks.blocks(far.query.client)
    assert not manager.locks.blocks(bystander.query.client)
    manager.apply_blockers(blockers | {pid(near): (pid(far),)}, server.now)
    assert running(jobs) == [blocked, near, far]
    assert manager.queues["q"].admitted_over_limit == 2
    server.check_books()


def test_a_lock_holder_is_admitted_whatever_else_runs_over_a_limit():
    server = VirtualServer(queue("q", 2))
    holders = [server.connect(), server.connect()]
    for holder, row in zip(holders, "ab", strict=True):
        server.complete(WRITE, 0.01, on=holder, lock=row)
    for row in "ab":
        sleeper(server, WRITE, lock=row)
    needed = [sleeper(server, WRITE, on=holder) for holder in holders]
    server.run(0.1)
    assert running(needed) == needed
    needed[0].end()
    assert sleeper(server, WRITE, on=holders[0]).running


def test_a_queue_that_is_wholly_blocked_lets_others_in_and_at_most_doubles():
    server = VirtualServer(queue("q", 3))
    server.complete(WRITE, 0.01, on=server.connect(), lock="migration")
    blocked = [sleeper(server, WRITE, lock="migration") for _ in range(20)]
    needed = sleeper(server, "CREATE TABLE u ()", 0.5)
    server.run(0.9)
    assert (len(running(blocked)), needed.waiting) == (3, True)
    server.run(0.4)
    assert (len(running(blocked)), needed.running) == (3, True)
    server.run(5)
    assert len(running(blocked)) == 6
    server.check_books()


def test_a_foreign_table_that_loops_back_is_let_in():
    server = VirtualServer(queue("q", 1))
    outer, bystander = sleeper(server), sleeper(server)
    client = server.connect()
    client.identify("app", "postgres_fdw", False)
    inner = sleeper(server, on=client)
    server.manager.apply_blockers({}, server.now, {pid(outer)})
    assert inner.running
    inner.end()
    server.manager.apply_blockers({}, server.now + 5, {pid(outer)})
    assert bystander.waiting


def test_without_samples_a_client_that_has_written_does_not_wait_for_long():
    server = VirtualServer(queue("q", 1))
    server.sampling = False
    _, bystander, writer = sleeper(server), sleeper(server), sleeper(server, mid_work=True)
    server.run(1.2)
    assert writer.running and bystander.waiting


def test_blocked_statements_do_not_fill_the_short_lane():
    server = VirtualServer("short_query_queue = true\n" + queue("q", 1))
    server.complete(WRITE, 0.01, on=server.connect(), lock="catalog")
    sleeper(server)
    for _ in range(6):
        sleeper(server, "TABLE pg_class", lock="catalog")
    assert server.complete("SELECT 1", 0.01).response < 0.2


def test_a_read_that_hopped_for_being_slow_stays_out_of_the_short_lane():
    hop = rule("query_execution_time > 0.1", "hop", "hop_to = 'q'")
    server = VirtualServer("short_query_queue = true\n" + queue("a", 1, hop, "x") + queue("q", 1))
    sleeper(server, WRITE, 3)
    job = server.complete("slow", 2, cost=1, settings={"query_group": "x"})
    assert (job.used_lane, len(job.starts)) == (False, 2)


def test_a_client_in_mid_work_keeps_its_slot_for_a_moment():
    server = VirtualServer(queue("q", 1))
    cursor, waiter = sleeper(server, mid_work=True), sleeper(server, WRITE)
    cursor.park()
    cursor.send()
    assert cursor.running and waiter.waiting
    cursor.park()
    server.run(0.15)
    assert waiter.running


def test_a_stalled_statement_lends_its_slot_and_takes_it_back():
    server = VirtualServer(queue("q", 1))
    stalled, waiter = sleeper(server), sleeper(server, WRITE)
    stalled.stalled = True
    server.run(2.2)
    assert waiter.running
    stalled.stalled = False
    server.run(0.2)
    assert server.manager.queues["q"].in_use == 2


def test_a_replica_offers_slots_but_no_way_round_a_users_cap_or_a_rule():
    closed = queue("closed", 1, rule("query_execution_time > 0", "abort"), "x")
    server = VirtualServer(closed + queue("q", 1, "user_concurrency = 2"), replica=[REPLICA])
    manager, scaling, woken = server.manager, server.manager.scaling, []

    def take(job):
        return scaling.take(job.query, 2, set(), lambda: woken.append(job), server.now)

    _, scaled, capped = [sleeper(server) for _ in range(3)]
    replica = take(scaled)
    manager.run_on_replica(scaled.query, replica.url, 77, server.now)
    scaled.start(scaled.query)
    assert (scaled.query.backend_pid(), manager.queues["q"].in_use) == (77, 1)
    scaling.give_back(replica, "q")
    assert take(capped) is None
    server.check_books()
    scaled.end()
    assert take(capped) is replica and manager.queues["q"].scaled == 1
    other = sleeper(server, user="other")
    assert take(other) is None
    scaling.give_back(replica, "q")
    assert woken == [other]

    interventions.pause(manager, "closed", True, server.now)
    doomed = sleeper(server, settings={"query_group": "x"})
    manager.queues["closed"].set_paused(False)
    assert take(doomed) is None
    scaling.lagging(replica, server.now)
    assert take(other) is None and scaling.take_nudge() and not scaling.take_nudge()


def test_a_granted_priority_reaches_waiters_and_later_statements():
    server = VirtualServer(queue("q", 1))
    manager = server.manager
    first, ordinary, by_session = [sleeper(server, WRITE) for _ in range(3)]
    by_user = sleeper(server, WRITE, user="ann")
    interventions.set_user_priority(manager, "ann", 4.0, server.now)
    interventions.set_session_priority(manager, by_session.query.client, 2.0, server.now)
    assert manager.waiters(manager.queues["q"]) == [
        job.query for job in (by_user, by_session, ordinary)
    ]
    assert sleeper(server, user="ann").query.priority == 4
    interventions.set_user_priority(manager, "ann", 0.0, server.now)
    assert by_user.query.priority == 1
    assert interventions.find(manager, manager.journal.number(first.query)) is first.query
    assert interventions.find(manager, 0) is None


def test_an_observed_queue_records_what_it_would_have_done():
    limits = "max_waiting = 0\nmax_connections = 1" + rule("query_execution_time > 0", "abort")
    server = VirtualServer(queue("q", 1, limits), observe=True)
    jobs = [sleeper(server), sleeper(server, settings={"priority": "urgent"})]
    server.run(0.2)
    assert running(jobs) == jobs
    events = server.manager.journal.recent_actions
    assert [event.rule for event in events] == ["r", "client_settings", "max_waiting", "r"]
    assert all(event.observed for event in events)
    assert [len(server.manager.journal.take_let_through()) for _ in range(2)] == [2, 0]


def test_rules_on_a_result_act_once_a_mark_is_passed():
    rules = "max_rows_returned = 10\nmax_columns_in_result_set = 3" + rule("return_mb > 1", "abort")
    server = VirtualServer(queue("q", 9, rules))
    for rows, size, columns, cause in [
        (11, 0, 1, "rows"),
        (1, 2 << 20, 1, '"r"'),
        (0, 0, 4, "col"),
    ]:
        job = sleeper(server)
        server.step()
        run = job.query.run
        assert (run.row_mark, run.byte_mark, job.verdict) == (0, 1 << 20, None)
        run.count(rows, size)
        run.set_columns(columns)
        server.manager.review(job.query, server.now)
        assert cause in job.verdict.message
        assert job.query.rules.may_abort_result(rows, size, columns)


def test_a_rule_ends_a_connection_that_idles_in_a_transaction():
    server = VirtualServer(queue("q", 1, rule("idle_in_transaction_time > 5", "abort")))
    job = sleeper(server, WRITE)
    client, query = job.query.client, job.query
    client.set_in_transaction(True)
    server.manager.finish(query, COMPLETED, server.now)
    for seconds, ended in ((4.0, False), (6.0, True)):
        measured = {"idle_in_transaction_time": seconds}
        server.manager.apply_idle_sample(client, query, measured, server.now)
        assert (job.verdict is not None) == ended


def test_time_ahead_of_sending_is_not_running_and_a_cache_hit_takes_no_slot():
    server = VirtualServer(queue("q", 1, "max_execution_time = 1000"))
    manager, job = server.manager, sleeper(server)
    manager.preparing(job.query)
    server.run(2)
    hit = Query(job.query.client, classify(b"TABLE t"), b"TABLE t", server.now - 1)
    assert manager.route(hit, server.now) is None
    manager.served_from_cache(hit, 1, server.now)
    assert (hit.run.served_by, hit.waited, hit.last_wait) == ("cache", pytest.approx(1), 0)
    manager.prepared(job.query, server.now)
    server.run(0.9)
    assert job.verdict is None


def test_under_load_the_journal_keeps_only_statements_of_note():
    server = VirtualServer(queue("q", 1, rule("query_priority < 1", "abort")))
    server.manager.journal.start_recording()
    for _ in range(journal.KEPT_PER_SECOND + 5):
        sleeper(server).end()
    aborted = sleeper(server, settings={"priority": "low"})
    queries, events = server.manager.journal.take_backlog()
    assert (len(queries), server.manager.journal.skipped) == (journal.KEPT_PER_SECOND + 1, 5)
    assert queries[-1] is aborted.query is events[0].query
