"""Observing the proxy, one queue or one rule: nothing is done, and what would be is on record."""

import psycopg
import pytest

from tests.harness import wait_until

STRICT = """
memory = "1GB"
short_query_queue = false

[[queue]]
name = "strict"
user_group = ["alice"]
query_concurrency = 1
max_waiting = 1
max_connections = 2
max_queue_time = "1ms"
max_execution_time = 100
settings = {{ random_page_cost = 7 }}
{observe}
rules = [
  {{ rule_name = "stop", predicate = "query_blocked_time > 0", action = "abort" }},
  {{ rule_name = "move", predicate = "query_execution_time > 0", action = "hop", hop_to = "rest" }},
  {{ rule_name = "yield", predicate = "query_queue_time < 1", action = "change_query_priority",\
     value = "low" }},
]

[[queue]]
name = "rest"
max_execution_time = 100
"""
SETTINGS = "SELECT current_setting('work_mem'), current_setting('random_page_cost')"
ACTIONS = "SELECT rule, action, action_value, note, observed FROM wlm.stl_wlm_rule_action"


@pytest.mark.parametrize("scope", ["proxy", "queue"])
def test_nothing_is_held_cancelled_or_set_and_all_of_it_is_recorded(proxy, db, gate, scope):
    db.install()
    policy = STRICT.format(observe="observe = true" if scope == "queue" else "")
    p = proxy(policy, *["--observe"] * (scope == "proxy"), env={"PGWLM_HISTORY_TEXT": "full"})
    clients = [p.connect() for _ in range(3)]
    runs = [gate.hold(client) for client in clients]
    p.wait_for_metric("pgwlm_rule_actions_total", 3, rule="stop")
    p.wait_for_metric("pgwlm_rule_actions_total", 3, rule="max_execution_time")
    if scope == "queue":
        with pytest.raises(psycopg.errors.QueryCanceled, match='queue "rest"'):
            p.connect(db.role("bob")).execute(gate.sql)
    gate.open()
    assert [run.result().rowcount for run in runs] == [1] * 3
    clients[0].execute("SET wlm_query_slot_count = 9")
    assert clients[0].execute(SETTINGS).fetchone() == ("4MB", "4")

    too_many = 'wlm_query_slot_count 9 is more than the 1 slots of queue "strict"'
    expected = {
        ("stop", "abort", "", "", True),
        ("move", "hop", "", 'to queue "rest"', True),
        ("yield", "change_query_priority", "low", "", True),
        ("max_execution_time", "abort", "", "", True),
        ("max_waiting", "abort", "", "its max_waiting is 1", True),
        ("client_settings", "abort", "", too_many, True),
    }
    strict = f"{ACTIONS} WHERE service_class_name = 'strict'"
    wait_until(lambda: set(db.rows(strict)) == expected, "each forgone action to be stored")
    stored = db.rows(
        "SELECT would_wait, queue_time, hops, priority_name, outcome,"
        " (metrics -> 'query_blocked_time')::float > 0 AND metrics ? 'query_cpu_time'"
        " FROM wlm.svv_wlm_query_history WHERE user_name = 'alice' AND querytxt = %s"
        " ORDER BY arrived_at",
        [gate.sql],
    )
    assert stored == [(full, 0, 0, "Normal", "completed", True) for full in (False, True, True)]
    assert p.stop() == 0
    for words in (
        'rule would have acted rule="move" action="hop"',
        'observed: statements found their queue full queue="strict"',
        'observed: connections would have been refused queue="strict" count=1',
    ):
        assert words in p.log()


def test_an_observed_rule_does_nothing_and_leaves_the_others_to_act(proxy, db, gate):
    db.install()
    p = proxy("""
        [[queue]]
        [[queue.rules]]
        rule_name = "on_trial"
        predicate = "query_execution_time > 0"
        action = "abort"
        observe = true
        [[queue.rules]]
        rule_name = "in_force"
        predicate = "query_execution_time > 0"
        action = "change_query_priority"
        value = "low"
    """)
    run = gate.hold(p.connect())
    p.wait_for_log('rule would have acted rule="on_trial" action="abort"')
    gate.open()
    assert run.result().rowcount == 1
    expected = {
        ("on_trial", "abort", "", "", True),
        ("in_force", "change_query_priority", "low", "", False),
    }
    wait_until(lambda: set(db.rows(ACTIONS)) == expected, "both rules to be stored")
