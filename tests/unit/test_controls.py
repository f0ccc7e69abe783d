"""Refusals, blocks, budgets and schedules: their keys, and their work on a virtual clock."""

import re
from datetime import UTC, datetime

import pytest

from pgwlm.policy.model import METRICS, Predicate, Rule
from pgwlm.policy.schedule import minute_of_week, policy_at
from pgwlm.sql.classify import classify
from pgwlm.wlm import interventions
from pgwlm.wlm.journal import RuleEvent
from pgwlm.wlm.query import ABORTED, REFUSED
from pgwlm.wlm.queues.changes import BLOCK, PAUSE, Change
from pgwlm.wlm.queues.ledger import MAX_ACCOUNTS, SLICES, Ledger
from pgwlm.wlm.rules.wording import explanation
from tests.harness.programs import REPOSITORY
from tests.unit.histories import history, ran, replay
from tests.unit.policies import policy, refusal, rule
from tests.unit.virtual_server import VirtualServer

QUEUE = '[[queue]]\nname = "q"\nquery_concurrency = 1\n'
WIDE = QUEUE.replace("1", "9")
MINUTE = 'window = "1min"'
CHART = str(classify(b"SELECT * FROM chart").fingerprint)


def period(start="22:00", end="06:00", more="query_concurrency = 6"):
    return f'[[queue.schedule]]\nfrom = "{start}"\nto = "{end}"\n{more}\n'


def unix(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (QUEUE + rule("query_cpu_time > 1", "refuse"), "rule 1 ('r'): refuse can't use query_cpu"),
        (QUEUE + rule("user_cpu_time > 1"), 'add window = "1h"'),
        (QUEUE + rule(more=MINUTE), "window is only for user_execution_time"),
        (QUEUE + rule("user_cpu_time > 1", more='window = "900d"'), 'at most "366d"'),
        (QUEUE + "fingerprint = 1.5e18", "queue 1 ('q'): fingerprint: expected a fingerprint"),
        (QUEUE + period("10pm"), "schedule 1: from: expected a time on the 24-hour clock"),
        (QUEUE + period("06:00"), "from and to are the same"),
        (QUEUE + period(more=""), "it changes nothing"),
        (QUEUE + period(more='days = "mon-fri"'), "unknown day 'mon-fri'"),
        (QUEUE + period() + period("05:00", "07:00"), "both set query_concurrency on Monday at 05"),
        ("[[queue]]\n" + period(), "can't be scheduled in an automatic queue"),
        (
            QUEUE + 'database = "a"\n' + period(more="memory_percent_to_use = 60"),
            "adds up to 110 on Monday at 22:00",
        ),
        (QUEUE + "short_query_queue = true", "can only be turned off for one queue"),
        ('[[queue]]\nqueue_type = "auto"\nquery_concurrency = "unlimited"', "make it manual"),
        ('timezone = "Europe/Berln"', "did you mean 'Europe/Berlin'?"),
        ('webhook = "hooks.example.com/hush"', "webhook: expected a URL that begins with https"),
    ],
)
def test_an_error_names_the_place_and_the_fix(text, words):
    assert words in refusal(text) and "hush" not in refusal(text)


def test_an_unlimited_queue_leaves_the_others_automatic():
    made = policy('[[queue]]\nuser_group = "deploy"\nquery_concurrency = "Unlimited"')
    assert [(q.auto, q.query_concurrency) for q in made.queues] == [(False, None), (True, None)]
    assert made.short_query_queue


@pytest.mark.parametrize(
    ("start", "end", "days", "since", "spans"),
    [
        ("22:00", "06:00", "sun", "2026-01-04", [("04 21:00", "05 05:00")]),  # over the week's end
        ("22:00", "06:00", "sat", "2026-03-28", [("28 21:00", "29 04:00")]),  # a short night
        ("22:00", "06:00", "sat", "2026-10-24", [("24 20:00", "25 05:00")]),  # a long one
        ("02:30", "04:00", "sun", "2026-03-28", [("29 01:00", "29 02:00")]),  # 02:30 never comes
        ("01:00", "02:30", "sun", "2026-10-24", [("24 23:00", "25 00:30")]),  # 02:30 comes twice
        ("02:30", "04:00", "sun", "2026-10-24", [("25 00:30", "25 03:00")]),
    ],
)
def test_a_period_begins_once_and_ends_once(start, end, days, since, spans):
    made = policy(QUEUE + period(start, end, f'days = "{days}"\nquery_concurrency = 6'))
    edges, slots = [], 1
    for moment in range(int(unix(since)), int(unix(since)) + 2 * 86400, 600):
        now = policy_at(made, minute_of_week(moment, "Europe/Berlin")).queues[0].query_concurrency
        if now != slots:
            edges.append(f"{datetime.fromtimestamp(moment, UTC):%d %H:%M}")
        slots = now
    assert list(zip(edges[::2], edges[1::2], strict=True)) == spans


def test_a_schedule_starts_waiters_at_its_minute_and_an_operator_outranks_it():
    more = 'query_concurrency = 3\npriority = "high"\nmemory_percent_to_use = 60'
    server = VirtualServer(QUEUE + period(more=more), timezone="UTC", memory="100MB")
    manager, queue = server.manager, server.manager.queues["q"]
    manager.epoch = unix("2026-01-01 21:59:58") - server.now
    server.run(0.2)
    jobs = [server.submit("t", 100, processes=0) for _ in range(4)]
    server.run(1.5)
    assert queue.in_use == 1
    server.run(0.5)
    assert (queue.in_use, queue.memory, jobs[3].query.priority) == (1, 60 << 20, 2)
    jobs[0].end()  # it kept a budget of all the memory
    assert queue.in_use == 3
    interventions.resize(manager, "q", 2, server.now)
    manager.epoch += 8 * 3600
    server.run(0.2)
    assert (queue.limit, queue.config.query_concurrency, queue.priority) == (2, 1, 1)
    server.check_books()


def test_the_simulator_follows_schedules_and_budgets():
    past = history(
        [ran(at, 5, sql="SELECT pg_sleep(5)", query_cpu_time=0) for at in (1, 1, 99, 99)]
    )
    past.epoch = unix("2026-01-01 21:59")
    assert replay(past, 'timezone = "UTC"\n' + QUEUE + period()).waits == pytest.approx(
        [0, 5, 0, 0]
    )
    limited = replay(past, WIDE + rule("user_query_count > 1", "refuse", MINUTE))
    assert [each == REFUSED for each in limited.outcomes] == [False, True, False, True]


def test_a_budget_is_judged_again_after_a_wait_and_comes_back_with_time():
    server = VirtualServer(QUEUE + rule("user_execution_time > 2s", "refuse", MINUTE))
    first, waiter, other = (server.submit("t", 3, user) for user in ("ann", "ann", "bob"))
    server.run(7)
    assert first.verdict is other.verdict is None and not waiter.starts
    assert waiter.verdict.outcome == REFUSED
    assert server.complete("SELECT 1", 0.01, user="ann").verdict is None
    server.run(50)
    assert server.submit("t", 1, "ann").verdict
    server.run(10)
    assert server.complete("t", 1, user="ann").verdict is None
    server.check_books()


@pytest.mark.parametrize("metric", ["user_execution_time", "user_cpu_time"])
def test_short_statements_add_up_and_a_reload_keeps_the_total(metric):
    text = QUEUE + rule(f"{metric} > 1s", "change_query_priority", MINUTE + '\nvalue = "low"')
    server = VirtualServer(text)
    assert server.complete("t", 0.05, times=15).query.priority == 1
    server.reload(text.replace("concurrency = 1", "concurrency = 2"))
    assert server.complete("t", 0.05, times=10).query.priority == 0.5


def test_running_statements_share_their_users_budget():
    server = VirtualServer(WIDE + rule("user_execution_time > 4s", "abort", MINUTE))
    jobs = [server.submit("t", 99, processes=0) for _ in range(4)]
    server.run(2)
    assert all(job.verdict.outcome == ABORTED and 1 < job.response < 1.3 for job in jobs)


def test_a_user_over_budget_hops_before_anything_is_sent():
    hop = rule("user_query_count > 2", "hop", MINUTE + '\nhop_to = "slow"')
    server = VirtualServer('[[queue]]\nname = "slow"\nquery_concurrency = 1\n' + QUEUE + hop)
    assert [server.complete("t", 0.1).query.queue_name for _ in range(3)] == ["q", "q", "slow"]


def test_an_estimate_refuses_and_a_rule_without_a_predicate_closes_the_queue():
    server = VirtualServer(QUEUE + rule("nested_loop_join_row_count > 1e9", "refuse"))
    job = server.submit("t", 1)
    job.query.set_estimates({"nested_loop_join_row_count": 4005438000.0})
    server.manager.estimated(job.query, server.now)
    assert job.verdict.detail == (
        "The planner estimates that the query will compare 4.01 billion pairs of rows."
        " The limit is 1 billion. (nested_loop_join_row_count = 4005438000)"
    )
    server.reload(QUEUE + '[[queue.rules]]\nrule_name = "closed"\naction = "refuse"')
    assert server.submit("SELECT 1", 1).verdict.detail == "This queue takes no statements."


def test_every_metric_has_its_words():
    query = VirtualServer().submit("t", 1).query
    for name in METRICS:
        event = RuleEvent(query, "r", {name: 2048.0}, False, 0.0)
        said = explanation(Rule("r", (Predicate(name, ">", 60),), "abort"), event, frozenset())
        assert any(each in said for each in ("2,048", "2 GB", "34 min 8 s"))
        assert any(f"The limit is {each}." in said for each in ("60", "60%", "60 MB", "1 min"))


def test_a_ledger_stays_bounded_and_keeps_its_heavy_users():
    ledger = Ledger(20.0)
    for second in range(1, 100):
        ledger.advance(second)
        ledger.charge("heavy", 1.0, 0.0, 1.0)
    ledger.set_elsewhere("heavy", 90, 5.0, 0.0, 0.0)
    ledger.set_elsewhere("heavy", 90, 7.0, 0.0, 0.0)
    assert len(ledger.take_unsaved(False)) == SLICES + 1 and not ledger.take_unsaved(False)
    for number in range(3 * MAX_ACCOUNTS):
        ledger.charge(f"tenant {number}", 0.001, 0.0, 1.0)
    assert len(ledger.accounts) <= MAX_ACCOUNTS and ledger.account("heavy").seconds == 28


@pytest.mark.parametrize("observe", [False, True])
def test_a_block_reaches_what_runs_and_waits_and_then_expires(observe):
    server = VirtualServer(QUEUE, observe=observe)
    jobs = [server.submit("chart", 1) for _ in range(2)]
    interventions.block(server.manager, CHART, "", 2.0, server.now)
    jobs.append(server.submit("chart", 1))
    server.run(2.2)
    outcomes = [job.verdict and job.verdict.outcome for job in jobs]
    assert outcomes == ([None] * 3 if observe else [ABORTED, REFUSED, REFUSED])
    assert sum(server.manager.journal.action_counts.values()) == 3
    assert server.complete("chart", 0.1).verdict is None and not server.manager.changes.current


def test_what_is_not_yet_saved_outranks_the_store_and_unknown_kinds_are_kept():
    server = VirtualServer(QUEUE)
    manager, changes = server.manager, server.manager.changes
    interventions.pause(manager, "q", True, server.now)
    written = dict(changes.unsaved)
    interventions.pause(manager, "q", False, server.now)
    changes.saved(written)
    later = Change("of a later release", "x", {}, "dba", 0.0)
    changes.take_stored(
        [written[PAUSE, "q"], later, Change(BLOCK, CHART, {"message": ""}, "", 0.0)]
    )
    manager.follow_changes(server.now)
    assert not manager.queues["q"].paused and later in changes.current.values()
    assert server.submit("chart", 1).verdict


def test_every_recipe_loads_without_a_warning():
    page = (REPOSITORY / "docs" / "recipes.md").read_text(encoding="utf-8")
    recipes = re.findall(r"```toml\n(.*?)```", page, re.DOTALL)
    assert {policy(each).warnings for each in recipes} == {()}
