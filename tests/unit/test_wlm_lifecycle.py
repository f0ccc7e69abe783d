"""A query's life in the manager, beyond waiting its turn: hurried, supervised, parked, reloaded."""

import pytest

from pgwlm.sql.classify import classify
from pgwlm.wlm.query import Query
from tests.unit.policies import rule
from tests.unit.test_manual_wlm import LABELLED, queue, running, sleeper
from tests.unit.virtual_server import Job, VirtualServer


@pytest.mark.parametrize("policy", ["", queue("q", 1)], ids=["automatic", "manual"])
def test_a_hurried_query_starts_next_but_still_needs_a_slot(policy):
    server = VirtualServer(policy, cores=1)
    first = server.submit("UPDATE a SET n = 1", 5)
    others = [server.submit("UPDATE b SET n = 1", 5, user=who, mid_work=True) for who in "ab"]
    hurried = server.submit("UPDATE c SET n = 1", 5)
    server.manager.hurry(hurried.query, server.now)
    server.reload(policy)
    assert hurried.waiting
    first.end()
    assert running([*others, hurried]) == [hurried]


def commit_after(server, earlier, seconds):
    job = Job(server, seconds, processes=0)
    client = earlier.query.client
    client.owner = job
    job.query = Query(client, classify(b"COMMIT"), b"COMMIT", server.now)
    server.manager.supervise(job.query, server.now)
    job.start(job.query)
    return job


@pytest.mark.parametrize("limit", ["max_execution_time = 1000", rule(action="abort")])
def test_a_supervised_commit_takes_no_slot_and_is_counted_only_if_a_rule_fires(limit):
    server = VirtualServer(queue("q", 1, limit, "x") + queue("rest", 1))
    write = server.complete("DELETE FROM t", 0.1, settings=LABELLED)
    assert server.manager.has_rules_for(write.query.client)
    assert not server.manager.has_rules_for(server.complete("t", 0.1).query.client)
    home = server.manager.queues["q"]
    sleeper(server, "VACUUM t", settings=LABELLED)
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
