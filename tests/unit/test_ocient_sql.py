"""Ocient's statements as people type them, and the policy that stored classes make."""

import pytest

from pgwlm.policy.stored import with_stored
from pgwlm.sql.classify import classify
from pgwlm.sql.ocient_ddl import PROCEDURE, read_definitions
from tests.unit.policies import policy, queue, refusal


def definition(sql, encoding="utf-8"):
    assert classify(sql.encode(encoding)).system_names == (PROCEDURE,)
    [found] = read_definitions(sql.encode(encoding), 0, encoding)
    return found


def with_classes(text, groups=(), **classes):
    stored = {
        name: {"name": name, "settings": settings, "created": at}
        for at, (name, settings) in enumerate(classes.items())
    }
    return with_stored(policy(text), stored, {group: {"class": to} for group, to in groups})


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE SERVICE CLASS café max_rows_returned = 10, scheduling_priority = 2.5",
        "create service class CAFé MAX_ROWS_RETURNED=10,SCHEDULING_PRIORITY=2.5;;",
        'Create Service Class "café" "max_rows_returned" "10" scheduling_priority \'2.5\' ;',
        "-- why\r\nCREATE\tSERVICE /* a; b */ CLASS 'café'\r\n WITH max_rows_returned = +10,"
        "-- c\r\nscheduling_priority = $$2.5$$ -- d",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "latin1"])
def test_however_a_class_is_typed_it_means_the_same(sql, encoding):
    found = definition(sql, encoding)
    assert (found.verb, found.names, found.error) == ("create", ["café"], "")
    made = with_classes("", x=found.settings)
    assert made == with_classes("", x={"max_rows_returned": 10, "scheduling_priority": 2.5})


@pytest.mark.parametrize(
    ("sql", "says"),
    [
        ("CREATE SERVICE CLASS", "end of input: expected a class's name"),
        ("CREATE SERVICE CLASS a x = 1,", "end of input: expected a setting's name"),
        ("CREATE SERVICE CLASS a x = $1", 'near "$1": expected a value for x'),
        ("CREATE SERVICE CLASS a x = 1, X = 2", "x is given twice"),
        ("CREATE SERVICE CLASS a x = {y = 1; SELECT 1", "end of input"),
        (f"CREATE SERVICE CLASS a statement_text '{'x' * 2000}'", "shorten it"),
        ("ALTER SERVICE CLASS a", "expected a setting's name"),
        ("DROP SERVICE CLASS a b", 'near "b": expected the end'),
        ("ALTER GROUP g SET SERVICE CLASS", "expected a class's name"),
    ],
)
def test_a_slip_is_named(sql, says):
    assert says in definition(sql).error


@pytest.mark.parametrize(
    "sql",
    ["ALTER GROUP service ADD USER class", "CREATE TABLE service (class int)", "DROP SERVER class"],
)
def test_postgresqls_own_statements_are_left_alone(sql):
    assert classify(sql.encode()).system_names == ()


@pytest.mark.parametrize(
    "clauses",
    [
        "USING SERVICE CLASS low USING SCHEDULING_PRIORITY = 0.5",
        "using scheduling_priority='0.5', service class \"low\";",
        'Using /* which */ Service\r\nClass LOW using SCHEDULING_PRIORITY = "0.5" ; -- done',
    ],
)
@pytest.mark.parametrize("query", ["SELECT 1 FROM t", "DELETE FROM t USING service class"])
def test_a_query_is_the_same_query_with_its_clauses(query, clauses):
    sql = f"{query} {clauses}".encode()
    statement, plain = classify(sql), classify(query.encode())
    assert statement.using == {"serviceclass": "low", "priority": "0.5"}
    assert (statement.fingerprint, statement.read) == (plain.fingerprint, plain.read)
    assert len(statement.rewritten) == len(sql) and not classify(statement.rewritten).special
    assert classify(sql.replace(b"0.5", b"0.7")).using["priority"] == "0.7"


def test_low_latency_may_be_a_map():
    on = queue("low_latency = true").settings
    assert queue("low_latency = {half_parallelism = true}").settings == on
    assert queue("low_latency = {half_parallelism = false}").settings == {}
    assert "half_parallelism" in refusal("[[queue]]\nlow_latency = {half_paralelism = true}")
    for typed in ("{half_parallelism: true, load_balance_shuffle: false}", "(half_parallelism on)"):
        made, _ = with_classes(
            "", x=definition(f"CREATE SERVICE CLASS x low_latency {typed}").settings
        )
        assert (made.queues[-1].settings, made.warnings) == (on, policy("").warnings)


def test_stored_classes_follow_the_files_queues_and_share_what_memory_is_left():
    text = '[[queue]]\nname = "a"\nuser_group = "g"\nmemory_percent_to_use = 40\n'
    text += '[[queue]]\nname = "b"\nquery_concurrency = 1'
    made, problems = with_classes(text, [("h", "A")], z={}, y={"statement_text": "y"})
    assert (problems, made.default_queue) == ({}, "b")
    assert [(q.name, q.query_concurrency, q.memory_percent_to_use) for q in made.queues] == [
        ("a", 5, 40),
        ("b", 1, 20),
        ("y", None, 20),
        ("z", None, 20),
    ]
    assert [each.user_group for each in made.queues[0].selectors] == [("g",), ("h",)]
    assert not made.queues[-1].auto and with_classes("", z={})[0].queues[-1].auto


def test_what_can_not_be_used_is_left_out_with_a_reason():
    text = '[[queue]]\nname = "A"'
    made, problems = with_classes(text, [("g", "b")], a={}, b=[1], c={"rules": []})
    assert made == policy(text)
    assert list(problems) == [("class", "a"), ("class", "b"), ("class", "c"), ("group", "g")]
