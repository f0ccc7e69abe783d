"""What is known of a text from its words alone."""

import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgwlm.sql.analysis import Analysis
from pgwlm.sql.classify import CACHE_BYTES, classify
from pgwlm.sql.lexer import MAX_TOKENS, Tokens, dialect_for
from pgwlm.sql.statement import ALL_NAMES, ANY_SETTING, MAX_ANALYSED_BYTES, Statement
from pgwlm.sql.tags import MAX_TAGS, MAX_VALUE_LENGTH

FLAGS = """needs_slot light read writes spared explainable may_copy_in begins ends_transaction
    commits changes_schema with_hold shows_setting""".split()  # noqa: SIM905


def of(sql):
    return classify(sql.encode())


@pytest.mark.parametrize(
    ("sql", "kind", "flags"),
    [
        (" ; -- nothing", "utility", "light"),
        ("BEGIN", "utility", "light begins"),
        ("end", "utility", "light ends_transaction commits"),
        ("prepare transaction 'x'", "utility", "light ends_transaction commits"),
        ("rollback to a; release a", "utility", "light ends_transaction"),
        ("savepoint a; listen b; set constraints all immediate", "utility", "light"),
        ("discard plans", "utility", "light"),
        ("show query_group", "utility", "light shows_setting"),
        ("notify a", "utility", "needs_slot light writes"),
        ("lock t", "utility", "needs_slot writes"),
        ("(select * from t);", "select", "needs_slot read explainable"),
        ("select update, t.into, 1 as delete from t", "select", "needs_slot read explainable"),
        ("select * from t for no key update", "select", "needs_slot writes explainable"),
        ("select t.as from t as t for share", "select", "needs_slot writes explainable"),
        ("select nextval('s')", "select", "needs_slot writes explainable"),
        ("with d as (delete from t) select 1", "select", "needs_slot writes explainable"),
        ("with s as (select 1) update t set a = 1", "update", "needs_slot writes explainable"),
        ("with s as (table u) insert into t table s", "insert", "needs_slot writes explainable"),
        ("begin; table t; commit", "select", "needs_slot begins ends_transaction commits"),
        ("table t; begin; delete from t", "select", "needs_slot writes"),
        ("copy t (a) from stdin", "copy_from", "needs_slot writes spared may_copy_in"),
        ("copy t from '/file'", "copy_from", "needs_slot writes spared"),
        ("copy (select a from t) to stdout", "copy_to", "needs_slot read"),
        ("copy (delete from t returning a) to stdout", "copy_to", "needs_slot writes"),
        ("copy t to program 'cat'", "copy_to", "needs_slot writes"),
        ("set a = 1; vacuum t; analyse t", "vacuum", "needs_slot writes spared"),
        ("analyze t; table t", "analyze", "needs_slot writes"),
        ("alter table t add b int", "alter", "needs_slot writes spared changes_schema"),
        ("grant all on t to u", "ddl", "needs_slot writes changes_schema"),
        (
            "create table t (a int generated always as (1) stored)",
            "ddl",
            "needs_slot writes changes_schema",
        ),
        ("do $$ begin commit; end $$", "call", "needs_slot writes"),
        ("do $$ begin drop table t; end $$", "call", "needs_slot writes changes_schema"),
        ("explain delete from t", "explain", "needs_slot"),
        ("explain (analyze, buffers) delete from t", "explain", "needs_slot writes"),
        ("execute p(1)", "execute", "needs_slot writes explainable"),
        ("declare c cursor with hold for table t", "declare", "needs_slot explainable with_hold"),
        ("move forward 5 in c", "fetch", "needs_slot"),
    ],
)
def test_kind_and_flags(sql, kind, flags):
    statement = of(sql)
    assert statement.kind == kind
    assert {flag for flag in FLAGS if getattr(statement, flag)} == set(flags.split())


@pytest.mark.parametrize(
    ("sql", "read"),
    [
        ("create temp table c (a) as select * from t", True),
        ("select 1 as as into c", True),
        ("create table c as execute p", False),
        ("create table c as with d as (delete from t returning *) table d", False),
        ("create materialized view c as select 1", False),
    ],
)
def test_create_table_as(sql, read):
    statement = of(sql)
    assert (statement.kind, statement.read) == ("create_table_as", read)
    assert statement.writes and statement.changes_schema and statement.special


@pytest.mark.parametrize(
    "sql",
    [
        "select 'a",
        'select "a',
        "select $x$ a",
        "select /* /* */",
        "select 1)",
        "frobnicate",
        "(" * 999,
    ],
)
def test_odd_text_is_unknown_but_keeps_its_label(sql):
    statement = of("/* query_group='etl' */ " + sql)
    assert (statement.kind, statement.tags) == ("unknown", {"query_group": "etl"})
    assert of(sql).tags == {}


def test_names_of_cursors_and_prepared_statements():
    assert of('declare "My" no scroll cursor for select 1').cursor == b"My"
    assert of("FETCH 10 FROM Abc; fetch d").cursor == b"abc"
    assert of("close a; close all").closes == (b"a", ALL_NAMES)
    assert of("deallocate prepare a; prepare b (int) as select 1").deallocates == (b"a", b"b")
    assert of("discard all").closes == of("discard all").deallocates == (ALL_NAMES,)
    assert of("select * from STL_QUERY, t -- stv_recents").system_names == ("stl_query",)


@pytest.mark.parametrize(
    "sql",
    [
        "select 1",
        "set a = 1; select version(), current_schema()",
        "select pg_terminate_backend(pid) from pg_stat_activity where usename in ('a')",
        "select extract(epoch from query_start), a is distinct from b from pg_stat_activity",
        "select * from information_schema.columns c join (pg_class r join pg_am on true) on true",
        "select count(*) from stl_wlm_query where x > dateadd(day, -1, getdate())",
        "with a as (select 1), b (n) as materialized (table a) select from b, generate_series(1,9)",
        """select table_name from information_schema.tables where table_schema in (
             select trim(s[i]) from generate_series(
               array_lower(string_to_array(current_setting('search_path'), ','), 1),
               array_upper(string_to_array(current_setting('search_path'), ','), 1)) as i,
             string_to_array(current_setting('search_path'), ',') s)""",
        "select 1 from information_schema.columns where table_name = (parse_ident('a.b'))[2]",
        "select generate_series(1, pg_catalog.array_upper(pg_catalog.current_schemas(false), 1))",
    ],
)
def test_light(sql):
    assert of(sql).light


@pytest.mark.parametrize(
    "sql",
    [
        "select pg_sleep(1)",
        "select public.version()",
        "select 1; select * from t",
        "select * from pg_class, t",
        "select * from pg_class c join pg_am a on a.oid in (1, 2), only t",
        "select * from pg_class left join (t cross join pg_am) on true",
        "select (select count(*) from t), 'pg_catalog' from pg_class",
        "select distinct from t",
        "select * from pg_mine",
        "select * from public.pg_class",
        "select * from pg_class, lateral slow(oid)",
        "select * from pg_class where oid in (table t)",
        "select count(*) from generate_series(1, 100000000)",
        "select count(*) from generate_series(1, 9e9)",
        "select count(*) from generate_series(1, $1)",
        "select count(*) from generate_series(1, 999 * 999 * 999)",
        "select count(*) from generate_series(1, power(999, 3)::int)",
        "select count(*) from generate_series(1, array_upper('[99999999:99999999]={1}'::int[], 1))",
        "select count(*) from generate_series(1, (string_to_array('99999999', ','))[1]::int)",
        "select generate_series(cardinality(string_to_array('a', ',')), 99999999)",
        "select generate_series(1, cardinality(string_to_array(generate_series(1, 9e9), ',')))",
        "with t as (select * from t) select * from t",
        "select * from (with t as (select 1) table t) s, t",
        "with recursive r (n) as (select 1 union select n + 1 from r) table r",
        "delete from pg_class",
    ],
)
def test_not_light(sql):
    assert not of(sql).light


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ('SET LOCAL "Work_Mem" = 1; reset a.b', ("work_mem", "a.b")),
        ("set local role x", ("role",)),
        ("set session authorization x", ("session_authorization",)),
        ("set session session authorization default", ("session_authorization",)),
        (
            "set schema 'x'; reset time zone; set names 'x'",
            ("search_path", "timezone", "client_encoding"),
        ),
        ("select set_config('TimeZone'::text, 'UTC', false)", ("timezone",)),
        ("set wlm.q_group = 'x'", ("query_group",)),
        ("select set_config('a' || 'b', '', false)", (ANY_SETTING,)),
        ("select set_config($1, $2, false)", (ANY_SETTING,)),
        ("update pg_settings set setting = 1", (ANY_SETTING,)),
        ("reset all", (ANY_SETTING,)),
        ("call p()", (ANY_SETTING,)),
        ("alter role x set work_mem = 1; update t set role = 1", ()),
    ],
)
def test_settings_changed(sql, names):
    assert of(sql).sets == names


@pytest.mark.parametrize(
    ("sql", "rewritten"),
    [
        ("SET /* é */ LOCAL Query_Group TO 'a'", "SET /* é */ LOCAL wlm.q_group TO 'a'"),
        ('show "QUERY_GROUP"; reset priority', 'show "wlm.q_group"; reset wlm.prio'),
        ("set priority 2", "set wlm.prio=2"),
        ("set serviceclass'a'", "set wlm.svcclass= 'a'"),
        ("set serviceclass reset", "set wlm.svcclass=DEFAULT"),
        (
            "alter user u in database d set adjusttime = 1",
            "alter user u in database d set wlm.adtime = 1",
        ),
        ("alter database d reset query_group", "alter database d reset wlm.q_group"),
        (
            "select current_setting('Query_Group', true)",
            "select current_setting('wlm.q_group', true)",
        ),
        (
            "select set_config($$priority$$, '1', true)",
            "select set_config('wlm.prio'  , '1', true)",
        ),
        ("update t set priority = 1 where query_group = 'query_group'", None),
        ("alter table t set (priority = 1)", None),
        ("alter user mapping for u server s options (set priority '1')", None),
        ("set app.priority = 1; set priority.x = 1; set a = priority", None),
        ("select mine.current_setting('priority')", None),
    ],
)
def test_rewriting(sql, rewritten):
    assert of(sql).rewritten == (rewritten and rewritten.encode())


@pytest.mark.parametrize(
    ("sql", "settings"),
    [
        ("set query_group to 'it''s'; table t; set query_group to b", {"query_group": "it's"}),
        ("begin; set local query_group = ETL; table t", {"query_group": "etl"}),
        ("set priority -1.5; reset query_group", {"priority": "-1.5", "query_group": ""}),
        ("set wlm_query_slot_count to default; table t", {"wlm_query_slot_count": ""}),
        ("set local query_group = a; set priority = 1; commit; table t", {"priority": "1"}),
        ("begin; set query_group = a; rollback; table t", {}),
    ],
)
def test_settings_that_lead_the_work(sql, settings):
    assert of(sql).leading_settings == settings


@pytest.mark.parametrize(
    ("sql", "tags"),
    [
        ("select 1 -- Query_Group = etl, priority=2", {"query_group": "etl", "priority": "2"}),
        (
            '/* {"app": "dbt", "node_id": "model.a", "x": [1]} */ select 1',
            {"tool": "dbt", "app": "dbt", "node_id": "model.a"},
        ),
        (
            "-- Metabase:: userID: 7 queryType: MBQL\nselect 1",
            {"tool": "metabase", "user": "7", "userid": "7", "querytype": "MBQL"},
        ),
        (
            """-- Looker Query Context '{"user_id":12,"history_slug":"ab"}'\nselect 1""",
            {"tool": "looker", "user": "12", "user_id": "12", "history_slug": "ab"},
        ),
        (
            r"select 1 /*route='%2Fa%00',action='it\'s'*/;",
            {"tool": "sqlcommenter", "route": "/a", "action": "it's"},
        ),
        ("select '/* a=1 */' -- and priority = 1", {}),
        ("/* {not json */ select 1", {}),
    ],
)
def test_tags(sql, tags):
    assert of(sql).tags == tags


def test_tags_are_bounded():
    tags = of(f"/* long='{'x' * 999}' {' '.join(f'k{n}=1' for n in range(99))} */ select 1").tags
    assert (len(tags), len(tags["long"])) == (MAX_TAGS, MAX_VALUE_LENGTH)


def test_fingerprints_tell_shapes_apart_and_nothing_else():
    groups = [
        [
            "select a from t where b = 1",
            "SELECT a/*x*/FROM t\nWHERE b=-2.5e3;",
            "select a from t where b=$$x$$",
        ],
        ["select a from t1 where b = 1"],
        ["select a from t2 where b = 1"],
        ["select a from t where b - 1"],
        [f"select a from t where b in ({', '.join(['7'] * n)})" for n in (1, 2, 9, 10, 10_000)],
        [f"select a from t where b in ({', '.join(['$1::date'] * n)})" for n in (1, 3)],
        ["insert into t values (1, f('a'))", "insert into t values (null, f('b')), (-3, f('c'))"],
        ["do $$begin perform f(1); end$$", "DO $b$ BEGIN PERFORM f('x'); END $b$"],
        ["do 'begin perform g(1); end'", "do 'begin perform g(''x''); end'"],
        ["do 'begin perform h(1); end'"],
        ["begin; do language plpgsql $$begin delete from t1; end$$"],
        ["begin; do language plpgsql $$begin delete from t2; end$$"],
    ]
    prints = [{of(sql).fingerprint for sql in group} for group in groups]
    assert [len(each) for each in prints] == [1] * len(groups)
    assert len(set.union(*prints)) == len(groups)
    assert all(0 <= number < 2**63 for number in set.union(*prints))


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        ("set priority = 1", "set priority = 2", "rewritten"),
        ("set wlm.prio = 1; table t", "set wlm.prio = 2; table t", "leading_settings"),
        ("select 1 /* a=1 */", "select 1 /* a=2 */", "tags"),
        ("select 1 /* a='x' */", "select 1 /* a='y' */", "tags"),
        ("fetch c1", "fetch c2", "cursor"),
        ('close "1"', 'close "2"', "closes"),
        ("select set_config('a', '', true)", "select set_config('b', '', true)", "sets"),
        ("select generate_series(1, 9)", "select generate_series(1, 999999)", "light"),
        ("select 1 -- 'a'", "select 1 -- '\n; delete from t --'", "writes"),
        ("select 'a' --'b'\n'c'", "select 'a' --'\n; delete from t; select --'\n'c'", "writes"),
        ("select E'a', 'b'", "select E'\\', '; delete from t --'", "writes"),
        (
            "select $a1$ $a2$; delete from t; --$a1$",
            "select $a1$ $a1$; delete from t; --$a1$",
            "writes",
        ),
    ],
)
def test_a_similar_text_never_gets_the_cached_answer(first, second, field):
    assert getattr(of(first), field) != getattr(of(second), field)


def test_texts_that_differ_in_constants_share_one_statement():
    assert of("table t1 limit 1 offset 'a'") is of("table t1 limit 23 offset 'bc'")


def facts(statement):
    names = [name for name in dir(statement) if not name.startswith("_") and name != "copy"]
    return {name: getattr(statement, name) for name in names}


def test_a_copy_has_every_field():
    original = Statement()
    others = {bool: True, int: 7, str: "x", dict: {"a": "b"}, tuple: ("a",), type(None): b"x"}
    for name, value in facts(original).items():
        setattr(original, name, others[type(value)])
    assert facts(original.copy()) == facts(original)


@given(
    st.sampled_from(["", " ", "/*a='1'*/", "/* b=2 */ "]),
    st.sampled_from(["select 1", "delete from t where a = ", "set priority = 1", "select '"]),
    st.lists(st.sampled_from([*"';/*-$\" \n1", "--", "$$", "/*", "*/", "; commit"]), max_size=3),
    st.sampled_from(["", "/*a='2'*/", "/*'*/", "/*$$*/;", "/*c=3*/ ;\n", "/*c=3*/ into u", "/*/"]),
)
@settings(max_examples=500)
def test_a_comment_read_apart_changes_nothing(first, statement, pieces, last):
    text = (first + statement + "".join(pieces) + last).encode()
    assert facts(classify(text)) == facts(Analysis(Tokens(text, 0)).statement)


def test_a_tagged_text_is_not_analysed_again_for_new_constants():
    assert of("/*tool='a1'*/ table t limit 1") is of("/*tool='a1'*/ table t limit 23")


def test_dialects():
    hidden = "select '\\'; delete from t --'"
    assert of(hidden).writes
    assert not classify(hidden.encode(), dialect_for("UTF8", False)).writes
    text = "select E'表'; delete from t --'".encode("cp932")
    assert classify(text, dialect_for("SJIS", True)).writes


def test_a_long_insert_keeps_its_kind_unless_it_may_hide_another_statement():
    insert = "insert into t values " + ", ".join(["(1, 'a;b', now())"] * (MAX_TOKENS // 2))
    assert of(insert + ";\n").kind == "insert"
    assert of(insert + "; commit").kind == "unknown"
    assert of("select 1" + " " * MAX_ANALYSED_BYTES).kind == "unknown"
    assert of("/* a=1 */ select '" + "''" * 200_000 + "'").kind == "unknown"
    long_select = of("select " + "a + " * MAX_TOKENS + "1 from t for update")
    assert long_select.writes and not long_select.read and not long_select.light


def test_memory_is_bounded():
    padding = "x" * 10_000
    tracemalloc.start()
    for number in range(1500):
        of(f"select c{number} /* {padding} */")
    held = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert held < 1.2 * CACHE_BYTES


def test_a_list_of_integers_has_one_fingerprint_whatever_its_length():
    lists = [", ".join(str(7 ** (n % 9)) for n in range(size)) for size in (1, 9, 60, 300, 5000)]
    found = [of(f"SELECT * FROM t WHERE a IN ({each}) FOR UPDATE") for each in lists]
    assert {(each.fingerprint, each.writes) for each in found} == {(found[0].fingerprint, True)}
