"""A query's life in the manager, beyond waiting its turn: hurried, supervised, parked, reloaded."""

import pytest

from pgwlm.policy.patterns import text_matcher
from pgwlm.policy.summary import summary
from pgwlm.sql.classify import classify
from pgwlm.wlm import interventions
from pgwlm.wlm.query import Query
from tests.unit.policies import policy, rule
from tests.unit.test_manual_wlm import LABELLED, queue, running, sleeper
from tests.unit.virtual_server import Job, VirtualServer


@pytest.mark.parametrize("text", ["", queue("q", 1)], ids=["automatic", "manual"])
def test_a_hurried_query_starts_next_but_still_needs_a_slot(text):
    server = VirtualServer(text, cores=1)
    first = server.submit("UPDATE a SET n = 1", 5)
    others = [server.submit("UPDATE b SET n = 1", 5, user=who, mid_work=True) for who in "ab"]
    hurried = server.submit("UPDATE c SET n = 1", 5)
    server.manager.hurry(hurried.query, server.now)
    server.reload(text)
    assert hurried.waiting
    first.end()
    assert running([*others, hurried]) == [hurried]


def commit_after(server, earlier, seconds):
    job = Job(server, seconds, processes=0)
    client = earlier.query.client
    client.owner, client.query = job, earlier.query
    job.query = Query(client, classify(b"COMMIT"), b"COMMIT", server.now)
    server.manager.supervise(job.query, server.now)
    job.start(job.query)
    return job


@pytest.mark.parametrize("limit", ["max_execution_time = 1000", rule(action="abort")])
def test_a_supervised_commit_takes_no_slot_and_is_counted_only_if_a_rule_fires(limit):
    server = VirtualServer(queue("q", 1, limit, "x") + queue("rest", 1))
    write = server.complete("DELETE FROM t", 0.1, settings=LABELLED)
    assert not server.manager.has_rules_for(sleeper(server).query.client)
    home = server.manager.queues["q"]
    assert server.manager.has_rules_for(sleeper(server, "VACUUM t", settings=LABELLED).query.client)
    quick = commit_after(server, write, 0.5)
    assert quick.running and home.in_use == 1
    server.run_until(lambda: quick.ended_at)
    assert quick.verdict is None and sum(home.outcomes) == 1
    slow = commit_after(server, write, 5)
    server.run_until(lambda: slow.ended_at)
    assert slow.verdict.sqlstate == "57014" and sum(home.outcomes) == 2


def test_a_supervised_commit_hops_to_a_full_queue_without_a_restart():
    hop = rule(action="hop", more="hop_to = 'rest'")
    server = VirtualServer(queue("q", 1, hop, "x") + queue("rest", 1))
    sleeper(server)
    commit = commit_after(server, server.complete("DELETE FROM t", 0.1, settings=LABELLED), 2)
    server.run(1.5)
    assert (commit.query.queue_name, len(commit.starts)) == ("rest", 1)
    assert server.manager.queues["rest"].in_use == 1


CLASSES = queue("x", 2, label="x") + queue("rest", 2, "max_priority = 'high'")


@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("priority = 'urgent',", ("rest", 0.5)),
        ("serviceclass = 'gold', adjustfactor = 'x', adjusttime = '-1'", ("rest", 0.5)),
        ("priority = 'high', serviceclass = 'gold'", ("rest", 2)),
        ("query_group = 'x', priority = 'urgent'", ("x", 0.5)),
        ("priority = ''", ("rest", 1)),
    ],
)
def test_an_unusable_tag_gives_way_to_the_clients_own_setting(comment, expected):
    server = VirtualServer(CLASSES)
    job = sleeper(server, f"-- {comment}\nDELETE FROM t", settings={"priority": "low"})
    server.run(0.3)
    assert job.running
    assert (job.query.queue_name, job.query.priority) == expected


def test_a_tag_does_not_take_away_the_class_that_a_client_has_set():
    chosen = {"query_group": "x", "serviceclass": "x"}
    job = sleeper(VirtualServer(CLASSES), "/* query_group='y' */ TABLE t", settings=chosen)
    assert job.running and job.query.queue_name == "x"


@pytest.mark.parametrize(
    ("selector", "label", "expected"),
    [
        ('user_group = ["ann"]', "", ("limited", "42501")),
        ('statement_kind = ["delete"]', "", ("limited", "limited")),
        ('query_group = ["x"]', "x", ("rest", "rest")),
        ('user_group = ["bob"]', "", ("rest", "rest")),
    ],
)
def test_naming_the_default_queue_is_no_way_out_of_a_queues_limits(selector, label, expected):
    text = f'[[queue]]\nname = "limited"\nquery_concurrency = 2\n{selector}\n' + queue("rest", 2)
    server, labels = VirtualServer(text), {"query_group": label} if label else {}
    jobs = [
        sleeper(server, sql, user="ann", settings=labels | chosen)
        for sql, chosen in (
            ("/* serviceclass='rest' */ DELETE FROM t", {}),
            ("DELETE FROM t", {"serviceclass": "Rest"}),
        )
    ]
    found = [job.verdict.sqlstate if job.verdict else job.query.queue_name for job in jobs]
    assert tuple(found) == expected


def test_a_bad_slot_count_fails_its_statement_even_in_a_comment():
    job = sleeper(VirtualServer(CLASSES), "/* wlm_query_slot_count='9' */ TABLE t")
    assert job.verdict.sqlstate == "22023"


ANY_TIME = "query_execution_time > 0"


@pytest.mark.parametrize(
    "rules",
    [
        rule(ANY_TIME, "abort"),
        rule("query_execution_time < 5", "abort"),
        rule("segment_execution_time = 0", "abort"),
        rule("query_cpu_time > 0", "abort"),
        rule([ANY_TIME, "query_priority = normal"], "abort"),
        rule(ANY_TIME, "hop"),
        rule(ANY_TIME, "hop", "hop_to = 'shut'"),
    ],
)
def test_a_rule_that_is_bound_to_fire_refuses_the_statement_unsent(rules):
    server = VirtualServer(queue("shut", 1, rule(ANY_TIME, "abort"), "x") + queue("q", 1, rules))
    at_once = sleeper(server, "DELETE FROM t")
    interventions.pause(server.manager, "q", True, server.now)
    after_a_wait = sleeper(server, "DELETE FROM t")
    interventions.pause(server.manager, "q", False, server.now)
    server.step()
    for job in (at_once, after_a_wait):
        assert (job.starts, job.verdict.sqlstate) == ([], "57014")
    assert [event.action for event in server.manager.journal.recent_actions].count("abort") == 2
    assert sleeper(server, "VACUUM t").running
    server.check_books()


def test_a_statement_that_is_bound_to_hop_waits_for_its_target():
    hop = rule(ANY_TIME, "hop", "hop_to = 'rest'")
    server = VirtualServer(queue("q", 1, hop, "x") + queue("rest", 1))
    first, second = [sleeper(server, "DELETE FROM t", settings=LABELLED) for _ in range(2)]
    assert (first.running, second.waiting, second.query.queue_name) == (True, True, "rest")
    first.end()
    assert len(second.starts) == 1
    server.check_books()


def test_max_waiting_holds_for_short_reads_but_not_for_pings():
    limits = "short_query_queue = true\nshort_query_slots = 1\n" + queue("q", 1, "max_waiting = 2")
    server = VirtualServer(limits)
    server.complete("panel", 0.01, times=3)
    sleeper(server)
    jobs = [sleeper(server, "panel") for _ in range(4)]
    assert [job.verdict and job.verdict.sqlstate for job in jobs] == [None, None, None, "53400"]
    assert sleeper(server, "SELECT 1").waiting


@pytest.mark.parametrize("limit", ["'10MB'", "10240"])
def test_temp_file_limit_is_enforced_for_roles_that_the_server_will_not_limit(limit):
    text = queue("q", 3, f"settings = {{ temp_file_limit = {limit} }}")
    server = VirtualServer(text)
    under, over, superuser = [sleeper(server, "VACUUM t") for _ in range(3)]
    superuser.query.client.superuser = True
    for job, megabytes in ((under, 9.0), (over, 11.0), (superuser, 11.0)):
        spill = {"query_temp_blocks_to_disk": megabytes}
        server.manager.apply_sample(job.query, job.query.attempt, spill, 1.0, server.now)
    assert under.verdict is None and superuser.verdict is None
    assert "temp_file_limit" in over.verdict.message
    assert any("for other roles, pgwlm aborts" in line for line in summary(policy(text)))


LOOSEST = "loosest_limits = true\n" + "".join(
    queue(name, 1, f"user_group = 'app'\nmax_elapsed_time = {seconds}")
    for name, seconds in (("strict", 1), ("lax", 5))
)


@pytest.mark.parametrize("more", ["", queue("new", 1, label="new")], ids=["unchanged", "changed"])
def test_a_reload_keeps_the_loosest_limits_and_an_operators_priority(more):
    server = VirtualServer(LOOSEST)
    jobs = [sleeper(server, seconds=3) for _ in range(4)]
    interventions.set_query_priority(server.manager, jobs[3].query, 4.0, server.now)
    server.reload(LOOSEST + more)
    server.run_until(lambda: not server.manager.live)
    assert [job.verdict for job in jobs] == [None] * 4
    assert jobs[3].starts < jobs[2].starts


def test_a_cursor_and_an_idle_transaction_follow_a_reload():
    server = VirtualServer(queue("q", 1))
    cursor = sleeper(server)
    server.run(0.5)
    cursor.park()
    server.reload(queue("q", 1, rule(action="abort")))
    assert server.manager.has_rules_for(cursor.query.client)
    cursor.send()
    server.run(0.6)
    assert cursor.verdict.sqlstate == "57014"


def test_a_cursor_keeps_its_pending_hop_between_fetches():
    hop = rule(action="hop", more="hop_to = 'rest'")
    server = VirtualServer(queue("q", 1, hop, "x") + queue("rest", 1))
    in_the_way, cursor = sleeper(server), sleeper(server, settings=LABELLED, plain=False)
    server.run(1.5)
    cursor.park()
    cursor.send()
    assert cursor.query.queue_name == "q"
    in_the_way.end()
    assert cursor.query.queue_name == "rest"
    server.check_books()


@pytest.mark.parametrize(
    ("pattern", "text", "matches"),
    [
        ("(a+)+b", "a" * 4096, False),  # a backtracking engine would never finish
        ("select.*from é$", "SELECT *\nFROM É\n", True),
        (r"\borders\b", "TABLE reorders", False),
    ],
    ids=["nested repeats", "case and newlines", "words"],
)
def test_statement_text(pattern, text, matches):
    assert text_matcher(pattern)(text) == matches
