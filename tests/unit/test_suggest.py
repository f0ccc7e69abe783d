"""The policy that is suggested for a history."""

import pytest

from pgwlm.wlm.query import COMPLETED
from pgwlm.wlm.tuning.draft import as_policy, as_toml
from pgwlm.wlm.tuning.guard_rails import guard_rails
from pgwlm.wlm.tuning.suggester import suggest
from tests.unit.histories import SERVER, flood, history, mean_response, ran, replay, sender
from tests.unit.policies import policy

DAY = 86_400.0


def suggested(past):
    """The file, once it is seen to load as what was simulated."""
    queues = suggest(past, SERVER, lambda done: None)
    text = as_toml(queues)
    assert policy(text).queues == as_policy(queues).queues
    return text


def queues_by_size(past, text):
    """Where the quick statements go, and where the long ones do."""
    pairs = list(zip(past.records, replay(past, text).queues, strict=True))
    return [{queue for each, queue in pairs if (each.ran > 1) == long} for long in (False, True)]


def test_the_suggestion_protects_dashboards_and_trips_no_ordinary_statement():
    past = history(flood())
    text = suggested(past)
    loaded = policy(text)
    slots = [(queue.name, queue.query_concurrency) for queue in loaded.queues]
    assert (slots, loaded.warnings) == ([("interactive", 8), ("reports", 2), ("other", 2)], ())
    result = replay(past, text)
    assert mean_response(past, result, "bi") < 0.045 / 3
    assert (result.rule_hits, set(result.outcomes)) == ([], {COMPLETED})


def test_work_that_needs_no_core_gets_as_many_slots_as_it_can_use():
    past = history([ran(1.0, 5, query_cpu_time=0) for _ in range(16)])
    assert policy(suggested(past)).queues[0].query_concurrency == 16


@pytest.mark.parametrize(
    ("traits", "selector", "heavy_queue"),
    [
        ({"heavy": lambda: sender("ann", ["staff", "science"]),
          "quick": lambda: sender("bob", ["staff"])}, 'user_group = ["science"]', "reports"),
        ({"heavy": lambda: sender(query_group="etl"), "quick": sender, "write": True},
         'query_group = ["etl"]', "loads"),
        ({"heavy": sender, "quick": lambda: sender(application="grafana")},
         'application_name = ["grafana"]', "reports"),
        ({"heavy": sender, "quick": sender, "tag": '/* {"app": "dbt"} */'},
         'tags.tool = ["dbt"]', "reports"),
    ],
)  # fmt: skip
def test_senders_are_told_apart_by_whatever_differs(traits, selector, heavy_queue):
    past = history(flood(**traits))
    text = suggested(past)
    assert selector in text
    assert queues_by_size(past, text) == [{"interactive"}, {heavy_queue}]


@pytest.mark.parametrize("quick_ones", [200, 4000])
def test_a_sender_is_judged_by_where_its_time_goes(quick_ones):
    records, dbt = flood(heavy=lambda: sender("dbt"), write=True), sender("dbt")
    records += [ran(40 + n / 100, 0.002, dbt, "DROP VIEW v") for n in range(quick_ones)]
    past = history(records)
    pairs = zip(past.records, replay(past, suggested(past)).queues, strict=True)
    assert {(each.sender.user, queue) for each, queue in pairs} == {
        ("dbt", "loads"),
        ("bi", "interactive"),
    }


def test_one_accident_does_not_make_a_dashboard_a_report():
    past = history([*flood(), ran(50.0, 60, sender("bi"), query_cpu_time=60)])
    pairs = zip(past.records, replay(past, suggested(past)).queues, strict=True)
    assert {queue for each, queue in pairs if each.sender.user == "bi"} == {"interactive"}


def test_senders_that_cannot_be_told_apart_share_a_queue_and_the_short_lane():
    past = history(flood(heavy=sender, quick=sender))
    text = suggested(past)
    assert queues_by_size(past, text) == [{"other"}, {"other"}]
    responses = sorted(replay(past, text).responses)
    assert responses[560] < 0.045 / 3


@pytest.mark.parametrize("name", ["a\"]\\ # 'é😀", "x = 1 [[queue]]", "bi_*"])
def test_names_stay_text(name):
    text = suggested(history(flood(quick=lambda: sender(name))))
    (selector,) = policy(text).queues[0].selectors
    assert (selector.user_group, selector.wild_card) == ((name,), False)


@pytest.mark.parametrize("name", ["a\nobserve = true", " padded ", "\x1b[2J"])
def test_a_name_that_no_file_can_hold_is_not_used(name):
    past = history(flood(quick=lambda: sender(name, application="grafana")))
    text = suggested(past)
    assert name.strip() not in text
    assert queues_by_size(past, text) == [{"interactive"}, {"reports"}]


def test_guard_rails_clear_ordinary_statements_and_not_an_accident():
    ordinary = [ran(1.0, 1 + n % 80, rows=30_000) for n in range(400)]
    spiller = ran(1.0, 80, query_temp_blocks_to_disk=1500)
    accident = ran(1.0, 20_000, rows=10**9)
    rules = guard_rails([*ordinary, spiller, accident], DAY, "")
    assert [(rule.predicate, rule.action, rule.observe) for rule in rules] == [
        ("query_execution_time > 5min", "log", False),
        ("query_execution_time > 20min", "abort", False),
        ("query_temp_blocks_to_disk > 20GB", "abort", False),
        ("return_row_count > 500000", "log", False),
    ]


@pytest.mark.parametrize(("count", "span"), [(400, 3600.0), (20, DAY)])
def test_little_history_cancels_nothing(count, span):
    rules = guard_rails([ran(1.0, 1) for _ in range(count)], span, "")
    assert [rule.observe for rule in rules if rule.action == "abort"] == [True]
