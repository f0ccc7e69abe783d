"""What the catalog says may be run again, run on a replica, or remembered."""

import re

import pytest

from pgwlm.sql.classify import classify
from pgwlm.sql.lexer import dialect_for
from pgwlm.sql.purity import purity_query
from pgwlm.sql.statement import CACHEABLE, EFFECT_FREE, IMPURE, PLAIN, PORTABLE, USER_FUNCTION

SCHEMA = """
create type mood as enum ('sad', 'glad');
create domain positive as int check (value > 0);
create domain due as date;
create table orders (id serial primary key, customer int, total numeric, placed date,
    at timestamptz, note text, random int, nextval int,
    mood mood, quantity positive, extra jsonb);
create table customers (id int primary key, name varchar(20));
create view totals as
    select c.name, sum(o.total), date_trunc('month', o.at), to_char(o.placed, 'YY')
    from orders o join customers c on c.id = o.customer where o.placed > date '2020-01-01'
    group by 1, 3, 4;
create view top_totals as select *, rank() over (order by sum) from totals;
create table events (day date) partition by range (day);
create table events_1 partition of events default;
create unlogged table scratch (a int);
create sequence counter;
create function bump() returns int language sql as $$ select nextval('public.counter')::int $$;
create function liar(int) returns int immutable language sql as $$ select bump() $$;
create function greeting(customers) returns int language sql as $$ select bump() $$;
create function plus(text, text) returns int language sql as $$ select bump() $$;
create function "Odd'\\name"() returns int language sql as $$ select bump() $$;
create function 表() returns int language sql as $$ select bump() $$;
create function a_name_so_long_that_the_server_keeps_only_its_first_63_bytes___() returns int
    language sql as $$ select bump() $$;
create operator ### (leftarg = text, rightarg = text, function = plus);
create domain counted as int check (bump() > 0);
create domain ticket as int check (nextval('counter') > 0);
create table tallies (n counted[]);
create type colour as enum ('red');
create function colour_number(colour) returns int language sql as $$ select bump() $$;
create cast (colour as int) with function colour_number as implicit;
create table paints (shade colour);
create view bumping as select bump();
create view drawing as select nextval('counter');
create view over_drawing as select * from (select 1 where exists (table drawing)) s;
create view operating as select 'a' ### 'b' as n;
create view locking as select * from customers for update;
create view shuffled as select * from customers order by random();
create view dated as select current_date;
create view dated_by_text as select 'now'::text::timestamp;
create view sampled as select * from customers tablesample system (50);
create view relations as select relname from pg_class;
create view loop_a as select 1 as n;
create view loop_b as select n from loop_a;
create or replace view loop_a as select n from loop_b;
create materialized view frozen as select bump();
create table secrets (a int);
alter table secrets enable row level security;
create view over_secrets as select * from secrets;
create foreign data wrapper nowhere;
create server far foreign data wrapper nowhere;
create foreign table remote (a int) server far;
create table parent (a int);
create table child () inherits (parent);
create foreign table grandchild () inherits (child) server far;
create schema other;
create view other.customers as select bump();
create function other.lower(int) returns int language sql as $$ select bump() $$;
"""

EXPECTED = {
    CACHEABLE: [
        "select 1",
        "values (1), (2)",
        "table customers",
        "select * from top_totals",
        "select * from events, frozen",
        "select * from loop_a",
        "copy orders to stdout",
        "select random, o.random, o.nextval, nextval, mood from orders o where id = $1",
        "select lower(name), max(id), length(replace(name, 'a', '')) from customers group by name",
        "select g, g::text, cast(g as numeric(10, 2)) from generate_series(1, 1000000) g",
        "select to_char(at, 'YYYY'), date_trunc('day', at), at::date from orders",
        "select extract(year from placed), max(note) from orders group by 1",
        "select timezone('UTC', at), at at time zone 'UTC', date(at), extra -> 0 from orders",
        "select date_trunc('day', o.at)::date, (at at time zone 'UTC')::date date from orders o",
        "select cast(max(at) + interval '1 day' as date), (placed + 1)::timestamp(0) from orders",
        "select $1::date, '2020-01-01'::timestamp::date, note as time, note::mood from orders",
        "select mode() within group (order by id), string_agg(note, '') from orders",
        "select 'unknown', 'snow' from orders where note like '%a%' and id in (1, 2)",
        """with recent as (select * from orders where at >= date '1995-01-01' - interval '9' day)
           select c.name, sum(total * (1 - 0.1)), avg(quantity), count(*), round(min(total), 2),
             substring(c.name from 1 for 2), coalesce(max(case when id > 1 then 1 end), 0)
           from recent r left join customers c using (id)
           where exists (select from orders where total between 1 and 2) group by 1 order by 2""",
    ],
    PORTABLE: ["select pg_sleep(0.1), * from customers"],
    PLAIN: [
        "select now()",
        "select current_date",
        "select current_user",
        "select age(at) from orders",
        "select pg_backend_pid()",
        "select current_setting('work_mem')",
        "select txid_current()",
        "select * from orders where placed = 'today'",
        "select * from orders where placed in ('a','b','c','d','e','f','g','h','i',' Yesterday ')",
        "select E'\\156ow'::date",
        "select 'no'\n'w'::date",
        "select ('n' || 'ow')::timestamptz",
        "select 'nowhere'::char(3)::date",
        "select o.note::pg_catalog.date from orders o",
        "select cast(note as timestamp with time zone) from orders",
        "select date(note) from orders",
        "select (note).date from orders",
        "select (extra ->> 'day')::date from orders",
        "select lower(note)::tstzrange from orders",
        "select min(note)::time from orders",
        "select x::date from (select note as x from orders) s",
        "select note::due from orders",
        "select d from orders, jsonb_to_record(extra) as r(d date)",
        "select '10:00'::time with time zone",
        "select 'orders'::regclass",
        "select * from customers tablesample bernoulli (10)",
        "select * from scratch",
        "select * from mine",
        "select * from counter",
        "select * from pg_class",
        "select * from relations",
        "select * from dated",
        "select * from dated_by_text",
        "select * from sampled",
        "create table copied as select * from totals",
        "select * into copied from totals",
    ],
    EFFECT_FREE: [
        "select * from secrets",
        "select * from over_secrets",
        "select random(), pg_sleep(1)",
        "select clock_timestamp(), gen_random_uuid(), pg_total_relation_size('orders')",
        "select * from shuffled",
    ],
    IMPURE: [
        "select 1; select 2",
        "insert into scratch values (1)",
        "with gone as (delete from scratch returning a) select * from gone",
        "select * from customers for share",
        "copy customers to program 'true'",
        "select random(), nextval('counter')",
        "select setseed(0.5)",
        "select pg_notify('a', 'b')",
        "select nextval('counter')",
        "select set_config('work_mem', '1MB', false)",
        "select pg_advisory_lock(1)",
        "select treat(1 as pg_advisory_lock)",
        "select (1).pg_advisory_lock",
        "select g.pg_advisory_lock from generate_series(1, 1) as g",
        "select c.greeting from customers c",
        "select BUMP /* */ ()",
        'select public."bump"()',
        'select U&"b\\0075mp"()',
        'select "Odd\'\\name"()',
        "select 表()",
        "select a_name_so_long_that_the_server_keeps_only_its_first_63_bytes___and_more()",
        "select liar(1)",
        "select 'a' ### 'b'",
        "select 1::counted",
        "select 1::ticket",
        "select * from tallies where n = '{1}'",
        "select abs(shade) from paints",
        "select table_to_xml('drawing', true, true, '')",
        "select * from bumping",
        "select * from over_drawing",
        "select * from operating",
        "select * from locking",
        "select * from remote",
        "select * from parent",
        "select * from other.customers",
        "select other.lower(1)",
        "create table copied as select bump()",
    ],
}


def level(connection, sql, encoding="utf-8", dialect=0):
    text = sql.encode(encoding)
    query = purity_query(text, dialect) if classify(text, dialect).read else None
    return IMPURE if query is None else max(IMPURE, int(connection.execute(query).fetchone()[0]))


def answer(connection, sql):
    with connection.transaction():
        connection.execute("set transaction read only")
        return int(connection.execute(purity_query(sql.encode(), 0)).fetchone()[0])


@pytest.fixture
def alice(db):
    db.execute(SCHEMA)
    return db.connect()


def test_each_read_gets_its_level(alice):
    alice.execute("create temp table mine (a int)")
    expected = {sql: wanted for wanted, texts in EXPECTED.items() for sql in texts}
    assert {sql: level(alice, sql) for sql in expected} == expected


def test_an_extensions_functions_count_by_their_volatility(alice, db):
    db.execute("""
        create extension intarray; create extension pg_trgm; create extension citext;
        create extension hstore; create extension cube; create extension tablefunc;
        create table people (email citext primary key, tags int[], facts hstore, place cube);
        create view nearby as select * from people where place <-> cube(1) < 2;
        create view alike as select * from customers where name % 'a';
        create function shout(citext) returns int immutable language sql as $$ select bump() $$;
    """)
    expected = {
        "select id - 1, max(name) from customers where id = 1 group by 1": CACHEABLE,
        "select facts -> 'a', facts::json, sort(tags) from people where email = 'a'": CACHEABLE,
        "select similarity(name, 'a') from customers": CACHEABLE,
        "select * from nearby order by email": CACHEABLE,
        "select * from alike": PLAIN,  # % follows a setting
        "select email, random() from people": EFFECT_FREE,
        "select set_limit(0.5)": IMPURE,
        "select * from crosstab('select 1, 1, bump()') as t (a int, b int)": USER_FUNCTION,
        "select shout('a')": USER_FUNCTION,
        "select * from operating": USER_FUNCTION,
    }
    assert {sql: answer(alice, sql) for sql in expected} == expected

    db.execute("create cast (citext as int) with function shout as implicit")
    assert answer(alice, "select abs(email) from people") == IMPURE


@pytest.mark.parametrize("siblings", [3, 200])
def test_a_special_partition_is_found_at_any_depth(alice, db, siblings):
    db.execute("create table wide (a int) partition by list (a)")
    for n in range(siblings):
        db.execute(f"create table wide_{n} partition of wide for values in ({n})")
    db.execute("create table rest partition of wide default partition by list (a)")
    assert answer(alice, "table wide") == CACHEABLE
    db.execute("create unlogged table fleeting partition of rest for values in (-1)")
    assert answer(alice, "table wide") == PLAIN
    db.execute("create foreign table away partition of rest for values in (-2) server far")
    assert answer(alice, "table wide") == IMPURE
    assert answer(alice, "table wide_1") == CACHEABLE


def test_partitions_are_not_visited_one_by_one(alice, db):
    db.execute("create table wide (a int) partition by list (a)")
    for n in range(300):
        db.execute(f"create table wide_{n} partition of wide for values in ({n})")
    db.execute("analyze pg_class, pg_inherits")
    explain = b"explain (analyze, costs off, timing off) " + purity_query(b"table wide", 0)
    loops = re.findall(r"loops=(\d+)", str(alice.execute(explain).fetchall()))
    assert max(map(int, loops)) < 50


def test_the_question_holds_none_of_the_statements_constants():
    query = purity_query(b"select f('hush', $x$hush$x$, 424242) /* hush */ from t", 0)
    assert b"hush" not in query and b"424242" not in query


def test_a_clock_word_changes_the_fingerprint_under_which_the_level_is_kept():
    fixed, other, moving = (
        classify(b"select * from t where day = '%s'" % day).fingerprint
        for day in (b"2020-01-01", b"2021-12-31", b"Today")
    )
    assert fixed == other != moving


def test_names_follow_the_search_path(alice):
    alice.execute("set search_path = OTHER, public")
    assert level(alice, "select * from customers") == IMPURE


def test_another_connection_can_ask_of_every_schema(alice, db):
    alice.execute("create temp view own as select bump()")
    db.execute("set search_path = pg_catalog")
    texts = ["begin; table orders; select random(); commit", "table customers", "table own"]
    levels = [int(db.value(purity_query(sql.encode(), 0, any_schema=True))) for sql in texts]
    assert levels == [EFFECT_FREE, USER_FUNCTION, USER_FUNCTION]


def test_names_are_read_in_the_clients_encoding(alice):
    alice.execute("set client_encoding = 'SJIS'")  # where the second byte of 表 is a backslash
    dialect = dialect_for("SJIS", True)
    assert level(alice, "select 表()", "cp932", dialect) == IMPURE
    assert level(alice, "select 1 as 表", "cp932", dialect) == CACHEABLE


def test_no_table_lock_is_waited_for(alice, db):
    with db.admin.transaction():
        db.admin.execute("lock table orders, top_totals, events in access exclusive mode")
        alice.execute("set lock_timeout = '5s'")
        assert level(alice, "select * from top_totals, events") == CACHEABLE


def test_a_hostile_search_path_runs_none_of_its_code(alice, db):
    """Every built-in that the query could use gets a twin that fails, ahead of pg_catalog."""
    db.execute("""
        create schema trap;
        grant usage on schema trap to public;
        do $do$ declare r record; begin
          for r in select oid, oprname, oprleft::regtype l, oprright::regtype r from pg_operator
            where oid < 16384 and oprname in ('=', '<>', '<', '>', '>=', '~', '-', '||')
              and oprleft::regtype::text ~ '^(oid|name|text|"char"|integer|smallint|any.*array)$'
          loop
            execute format('create function trap.f%s(%s, %s) returns bool language plpgsql
              as $$ begin raise ''trapped''; end $$', r.oid, r.l, r.r);
            execute format('create operator trap.%s (leftarg = %s, rightarg = %s,
              function = trap.f%s)', r.oprname, r.l, r.r, r.oid);
          end loop;
          for r in select relname from pg_class where relnamespace = 11 and relkind = 'r' loop
            execute format('create view trap.%I as select', r.relname);
          end loop;
        end $do$;
        create domain trap.text as int; create domain trap.name as int;
        create domain trap.oid as int;
    """)
    alice.execute("set search_path = trap, pg_catalog, public")
    alice.execute("set standard_conforming_strings = off")
    query = purity_query(b"select * from top_totals, events", 1)
    assert alice.execute(query).fetchone() == (str(USER_FUNCTION),)  # = itself is now the user's
    alice.execute(b"create temp view uses as " + query)
    assert (
        db.rows("""select refobjid from pg_depend d join pg_rewrite r on r.oid = d.objid
        where ev_class::regclass::text like '%uses' and refobjid >= 16384 and refobjid <> ev_class
        """)
        == []
    )
