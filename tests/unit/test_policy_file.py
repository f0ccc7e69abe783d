"""What a TOML policy means, and what is said about a bad one."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgwlm.policy.describe import describe
from pgwlm.policy.document import MAX_FILE_BYTES
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.load import POLICY_KEYS, load
from pgwlm.policy.model import METRICS, Predicate, Rule, Selector
from pgwlm.policy.patterns import text_matcher
from pgwlm.policy.proxy_settings import SETTING_KEYS
from pgwlm.policy.queues import QUEUE_KEYS
from pgwlm.policy.rules import PREDICATE_KEYS, RULE_KEYS
from pgwlm.policy.selectors import MATCH_KEYS
from pgwlm.policy.summary import summary
from pgwlm.sql.statement import KINDS
from tests.harness.programs import REPOSITORY
from tests.unit.policies import policy, queue, refusal, rule

REFERENCE = (REPOSITORY / "docs/configuration.md").read_text()
EXAMPLES = sorted([*REPOSITORY.glob("config/*.toml"), *REPOSITORY.glob("config/*.json")])
Q = "[[queue]]\n"


def test_without_queues_there_is_one_automatic_queue_with_acceleration():
    default = load(None, {}, {})[1]
    (only,) = default.queues
    assert (only.name, only.auto, only.query_concurrency) == ("Default queue", True, None)
    assert default.short_query_queue and not default.warnings
    assert policy("cores = 4") == default


@pytest.mark.parametrize(
    ("text", "slots"),
    [
        (Q + 'user_group = "a"', [None, None]),
        (Q + 'user_group = "a"\nquery_concurrency = 3', [3, 5]),
        (Q + 'user_group = "a"\nquery_concurrency = 3\n' + Q, [3, 5]),
        (Q + 'user_group = "a"\nquery_concurrency = 3\n' + Q + 'queue_type = "auto"', [3, None]),
        ("auto_wlm = false", [5]),
        (Q + 'query_concurrency = "Auto"', [None]),
        (Q + "memory_percent_to_use = 50", [5]),
    ],
)
def test_a_queue_that_states_no_slots_follows_the_others(text, slots):
    queues = policy(text).queues
    assert [each.query_concurrency for each in queues] == slots
    assert [each.auto for each in queues] == [count is None for count in slots]


def test_the_default_queue_is_the_last_without_a_selector():
    text = f'{Q}name = "a"\n{Q}name = "b"\n{Q}name = "c"\nquery_group = "x"'
    assert policy(text).default_queue == "b"


def test_generated_names_avoid_given_ones():
    text = f'{Q}query_group = "x"\n{Q}name = "queue 1"\ndatabase = "d"\n'
    text += f'{Q}name = "Default queue"\ndatabase = "e"'
    names = [each.name for each in policy(text).queues]
    assert names == ["Queue 2", "queue 1", "Default queue", "Queue 4"]


def test_conditions_on_a_queue_are_alternatives_and_those_in_a_match_go_together():
    selectors = queue("""
        user_group = ["bi_*"]
        user_group_wild_card = true
        query_group = "dash"
        statement_kind = "COPY"
        tags = { Tool = "dbt" }
        [[queue.match]]
        database = "sales"
        application_name = ["psql*"]
        wild_card = true
    """).selectors
    assert selectors == (
        Selector(user_group=("bi_*",), wild_card=True),
        Selector(query_group=("dash",)),
        Selector(statement_kind=("copy_from", "copy_to")),
        Selector(tags={"tool": ("dbt",)}),
        Selector(database=("sales",), application_name=("psql*",), wild_card=True),
    )


@pytest.mark.parametrize(
    ("like", "text", "matches"),
    [
        ("%from big%", "SELECT *\nFROM BIG x", True),
        ("select%", "with x as (select 1) table x", False),
        ("%big", "from big x", False),
        ("a_c", "abc", True),
        (r"a\_c", "abc", False),
        (r"100\%", "100%", True),
        ("select * [a].?", "select * [a].?", True),
        ("select *", "select 1", False),
        ("%a%a%a%a%a%a%a%a%b", "a" * 4000, False),
    ],
    ids=lambda value: str(value)[:20],
)
def test_like_patterns(like, text, matches):
    (selector,) = queue(
        f"statement_text = '{like}'\nstatement_text_matcher_type = 'LIKE'"
    ).selectors
    assert text_matcher(selector.statement_text)(text) == matches


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("query_execution_time > 90", 90),
        ("query_execution_time>500ms", 0.5),
        ("Query_CPU_Time > 1.5 min", 90),
        ("query_temp_blocks_to_disk > 2GB", 2048),
        ("query_blocks_read > 100", 100),
        ("return_mb > 512kB", 0.5),
        ("query_cpu_usage_percent < 1%", 1),
        ("return_row_count > 1,000,000", 1e6),
        ("scan_row_count > 1e9", 1e9),
        ("io_skew > 1.30", 1.3),
        ("query_priority = High", 2),
    ],
)
def test_predicates_keep_redshifts_units(written, value):
    assert queue(rule(written)).rules[0].predicate[0].value == value


def test_predicates_may_be_strings_or_tables():
    both = (Predicate("query_cpu_time", ">", 5), Predicate("cpu_skew", "<", 2))
    table = '{ metric_name = "query_cpu_time", operator = ">", value = "5s" }'
    mixed = rule("X").replace('"X"', f'[{table}, "cpu_skew < 2"]')
    assert queue(mixed).rules[0].predicate == both
    assert queue(rule("query_cpu_time > 5 AND cpu_skew < 2")).rules[0].predicate == both


def test_bare_times_are_milliseconds_only_where_redshift_has_them():
    read = queue("max_execution_time = 20000\nmax_queue_time = 20")
    assert (read.max_execution_time, read.max_queue_time, read.rules) == (20, 20, ())


def test_a_hop_target_takes_its_queues_spelling():
    text = Q + 'database = "d"' + rule(action="hop", more='hop_to = "ADHOC"\nobserve = true')
    (hop,) = policy(text + Q + 'name = "adhoc"').queues[0].rules
    assert (hop.hop_to, hop.observe) == ("adhoc", True)


@pytest.mark.parametrize(
    ("stated", "shares"),
    [([None, None], [50, 50]), ([40, None, None], [40, 30, 30]), ([100, None], [100, 5])],
)
def test_unstated_memory_is_an_equal_share_of_the_rest(stated, shares):
    queues = [{"query_concurrency": 1, "memory_percent_to_use": share} for share in stated]
    assert [each.memory_percent_to_use for each in policy(queues).queues] == shares


def test_ocients_limits_become_abort_rules():
    text = f"""temp_disk = "10GB"\n{Q}
        max_elapsed_time = 20
        max_rows_returned = 1000
        max_columns_in_result_set = 8
        max_temp_disk_usage = 25
    """
    assert policy(text).queues[0].rules == tuple(
        Rule(name, (Predicate(metric, ">", limit),), "abort")
        for name, metric, limit in [
            ("max_elapsed_time", "query_execution_time", 20),
            ("max_rows_returned", "return_row_count", 1000),
            ("max_columns_in_result_set", "return_column_count", 8),
            ("max_temp_disk_usage", "query_temp_blocks_to_disk", 2560),
        ]
    )


@pytest.mark.parametrize(("written", "megabytes"), [("'1GB'", 1024), ("0", 0), ("'0%'", 0)])
def test_a_spill_limit_needs_no_total_unless_it_is_a_share(written, megabytes):
    assert queue(f"max_temp_disk_usage = {written}").rules[0].predicate[0].value == megabytes


def test_ocients_defaults_limit_nothing():
    unlimited = (
        "max_elapsed_time max_concurrent_queries max_rows_returned max_columns_in_result_set "
        "cache_max_bytes cache_max_time max_elapsed_time_for_caching max_priority"
    )
    text = "".join(f"{key} = -1\n" for key in unlimited.split())
    read = policy(f"{Q}{text}max_temp_disk_usage = 100\nscheduling_priority = 1.0")
    (only,) = read.queues
    assert (only.auto, only.query_concurrency, only.rules) == (False, None, ())
    assert (only.cache_max_time, only.max_priority, read.warnings) == (0, 1000, ())


def test_the_cache_is_off_unless_both_age_and_size_allow_it():
    cached = queue('cache_max_time = "1min"\ncache_max_bytes = "2MB"')
    assert (cached.cache_max_time, cached.cache_max_bytes) == (60, 2 << 20)
    assert queue("cache_max_time = 60\ncache_max_bytes = -1").cache_max_time == 0


def test_bounds_apply_to_the_starting_priority():
    assert queue("scheduling_priority = 9\nmax_priority = 3").priority == 3
    assert queue('min_priority = "high"').priority == 2


def test_a_queues_own_settings_win_over_low_latency():
    read = queue("low_latency = true\nsettings = { JIT = true, hnsw.ef_search = 40 }")
    assert read.settings == {
        "jit": "on",
        "max_parallel_workers_per_gather": "0",
        "hnsw.ef_search": "40",
    }


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (Q + 'name = "a"\nquery_concurency = 1', "1 ('a'): unknown key 'query_concurency'; did"),
        (Q + "query_concurency = 1", "did you mean 'query_concurrency'?"),
        ("[[queues]]", "did you mean 'queue'?"),
        (Q + rule("query_cpu_tim > 1"), "rule 1 ('r'), predicate 1: metric_name: unknown metric"),
        (Q + rule("query_cpu_tim > 1"), "did you mean 'query_cpu_time'?"),
        (Q + rule(action="abrt"), "unknown action 'abrt'; did you mean 'abort'?"),
        (Q + rule(action="timeout"), "use one of: log, change_query_priority, hop, abort"),
        (Q + rule("query_cpu_time >= 1"), "unknown operator '>='"),
        (Q + rule("query_cpu_time"), "expected a comparison"),
        (Q + rule("query_cpu_time > 5GB"), "expected seconds"),
        (Q + rule("query_cpu_time > -1"), "expected seconds"),
        (Q + rule("io_skew > 1,3"), "expected a number"),
        (Q + rule("cpu_skew > 1 or io_skew > 1"), "expected a number"),
        (Q + rule([]), "predicate is empty"),
        (Q + rule() + rule(), "'r' is already in use"),
        (Q + rule(action="change_query_priority"), "needs the new priority"),
        (Q + 'name = "adhoc"' + rule(action="hop", more='hop_to = "adhok"'), "mean 'adhoc'?"),
        (Q + 'name = "a"' + rule(action="hop", more='hop_to = "a"'), "its own queue"),
        (Q + "query_concurrency = 0", "query_concurrency: expected a whole number from 1"),
        (Q + "query_concurrency = 2.5", "whole number"),
        (Q + "query_concurrency = true", "whole number"),
        (Q + "max_queue_time = nan", "expected seconds"),
        (Q + "query_concurrency = 1\nmax_concurrent_queries = 1", "keep one"),
        (Q + 'priority = "critical"', "only a superuser's"),
        (Q + 'priority = "hihg"', "did you mean 'high'?"),
        (Q + "min_priority = 3\nmax_priority = 2", "min_priority is above"),
        (Q + 'name = "SuperUser"', "built-in queue"),
        (Q + 'name = "Short query queue"', "built-in queue"),
        (Q + 'name = "a\\nb"', "one line"),
        (f'{Q}name = "a"\n{Q}name = "A"', "queue 2 ('A'): name: an earlier queue"),
        ((Q + "memory_percent_to_use = 60\n") * 2, "adds up to 120"),
        (Q + "max_temp_disk_usage = 20", "set temp_disk"),
        (Q + 'statement_text = "("', "not a regular expression"),
        (Q + 'statement_text = "a(?!b)"', "RE2 has no lookahead"),
        (Q + 'settings = { temp_file_limit = "lots" }', "temp_file_limit: expected a size"),
        (Q + 'statement_kind = "selct"', "did you mean 'select'?"),
        (Q + "[[queue.match]]\nwild_card = true", "no condition"),
        (Q + '[[queue.match]]\nuser_group = []\ndatabase = "d"', "user_group is empty"),
        (Q + 'settings = { Role = "postgres" }', "may not set role"),
        (Q + 'settings = { search_path = "x" }', "may not set search_path"),
        (Q + 'settings = { wlm.q_group = "x" }', "may not set wlm.q_group"),
        (Q + 'settings = { "jit = off; reset all" = 1 }', "not the name of a PostgreSQL setting"),
        (Q + 'memory = "8GB"', "before the first [[queue]]"),
        ("query_concurrency = 3", "under a [[queue]] header"),
        (Q + "name = ", "not valid TOML"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
        (Q * 101, "limit of 100"),
        (b"#" * (MAX_FILE_BYTES + 1), "limit of 1 MB"),
        ("a = " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_an_error_names_the_file_the_place_and_the_fix(text, said):
    message = refusal(text)
    assert "wlm.toml: " in message
    assert said in message


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nope\.toml: can't be read: No such file"):
        load(tmp_path / "nope.toml", {}, {})


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "the file is empty"),
        (Q + "memory_percent_to_use = 50", "set memory"),
        (Q + 'concurrency_scaling = "auto"', "without a replica"),
        ('replica = "postgresql://r"', "replica has no effect"),
        (Q + rule(action="hop"), "can only cancel"),
        (Q + rule("query_queue_time > 1", "hop"), "hop rule on query_queue_time is ignored"),
        (Q + rule("idle_in_transaction_time > 1", "hop"), "use log or abort"),
        (Q + rule(more='hop_to = "x"'), "unless the action is hop"),
        (Q + rule("query_execution_time > 600000"), "check its unit"),
        (Q + "max_execution_time = 60", "is 60 milliseconds"),
        (Q + 'user_group = "bi_*"\n' + Q, "set user_group_wild_card"),
        (Q + 'statement_text = "%big%"\n' + Q, "if it is a LIKE pattern"),
        (Q + Q, "'Queue 1': nothing reaches it"),
        (Q + 'restrict_to = "a"', "no effect on the default queue"),
        (Q + 'queue_type = "auto"\nquery_concurrency = 3', "no effect in an automatic queue"),
        (Q + "priority_adjustment_factor = 0.5", "set both"),
        (Q + "cache_max_bytes = 100", "set cache_max_time"),
        ("cache_memory = 0\n" + Q + "cache_max_time = 5", "while cache_memory is 0"),
        (Q + "half_parallelism = true", "no effect on PostgreSQL"),
        ('short_query_queue = false\nshort_query_max_time = "2s"', "short_query_queue is off"),
    ],
    ids=lambda value: repr(value[-30:]),
)
def test_a_setting_without_its_effect_draws_one_warning(text, said):
    (warning,) = policy(text).warnings
    assert said in warning


def test_flags_count_when_deciding_what_has_an_effect():
    text = Q + 'memory_percent_to_use = 50\nconcurrency_scaling = "auto"'
    assert not policy(text, flags={"memory": "8GB", "replica": ["postgresql://r"]}).warnings


ANYTHING = st.recursive(
    st.sampled_from([None, True, -1, 0, 0.5, 10**400, float("nan"), "", " ", ".", "auto", "5s"])
    | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


@settings(max_examples=150)
@given(st.sampled_from([*QUEUE_KEYS, *RULE_KEYS]), ANYTHING)
def test_any_value_under_any_key_loads_or_is_refused_cleanly(key, value):
    one_rule = {"rule_name": "r", "predicate": "cpu_skew > 1", "action": "hop", key: value}
    try:
        read = policy([{key: value} if key in QUEUE_KEYS else {"rules": [one_rule]}])
    except ConfigError as problem:
        assert "wlm.json: " in str(problem)
    else:
        assert describe(read)["queues"] and list(summary(read))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_each_shipped_policy_loads_without_warnings_and_is_documented(path):
    assert load(path, {}, {})[1].warnings == ()
    assert path.name in REFERENCE


def test_the_examples_in_the_reference_load_without_warnings():
    examples = re.findall(r"```toml\n(.*?)```", REFERENCE, re.DOTALL)
    assert examples
    assert [policy(example).warnings for example in examples] == [()] * len(examples)


def test_the_reference_names_every_key_metric_and_statement_kind():
    tables = (SETTING_KEYS, POLICY_KEYS, QUEUE_KEYS, MATCH_KEYS, RULE_KEYS, PREDICATE_KEYS)
    names = {name for table in (*tables, METRICS, KINDS) for name in table}
    others = [(REPOSITORY / "docs" / page).read_text() for page in ("ocient.md", "metrics.md")]
    assert names - set(re.findall(r"`(\w+)`", "".join([REFERENCE, *others]))) == set()
