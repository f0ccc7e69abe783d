"""The lexer and the classifier, with the server and real clients as the oracle."""

import asyncio
import random
import re
import subprocess

import asyncpg
import psycopg
import pytest
import sqlalchemy

from pgwlm.sql.classify import classify
from pgwlm.sql.encoding import python_codec
from pgwlm.sql.lexer import dialect_for
from pgwlm.sql.quoting import identifier, literal
from tests.harness import wire

OPENERS = ["'", "E'", "n'", "U&'", '1 as "', "$$", "$a$", "$表$", "1 /*", "1 --", "1 as a", "1+-"]
FILLERS = [*"';\\\"\n\r $表ｱ", "''", "$$", "$a$", "$A$", "/*", "*/", "--", "'\n'", ";select 1", "e"]
CLOSERS = {"1 /*": "*/", "1 --": "\n", "1 as a": "", "1+-": "1", '1 as "': '"'}
PSQL_COMMANDS = r"\d|\d+ t|\d+ v|\dt+|\di+|\df+|\dT+|\du|\dn+|\l+|\dp|\dx|\dRp+|\dD|\dP+"
WHOLE_STATEMENTS = [
    "",
    "create or replace function f() returns int begin atomic select 1 as end;"
    " select case when true then 1 end; end",
    "create or replace procedure p() begin atomic end",
    "create or replace rule r as on insert to t do (select 1; select 2)",
    "select begin atomic from t",
    "begin; end",
]


def random_text(rng):
    statements = []
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.1:
            statements.append(rng.choice(WHOLE_STATEMENTS))
            continue
        opener = rng.choice(OPENERS)
        closer = CLOSERS.get(opener, opener if opener[0] == "$" else "'")
        statements.append(
            f"select {opener}{''.join(rng.choices(FILLERS, k=rng.randint(0, 4)))}{closer}"
        )
    return ";".join(statements)


@pytest.mark.parametrize("standard", [True, False])
@pytest.mark.parametrize("encoding", ["UTF8", "SJIS", "GBK", "BIG5", "GB18030"])
def test_statements_are_counted_as_the_server_counts_them(db_with_table, encoding, standard):
    client = db_with_table.wire("postgres", client_encoding=encoding)
    client.query(f"set standard_conforming_strings = {standard}; set backslash_quote = on")
    client.query("set synchronous_commit = off")
    # A character whose second byte is a backslash.
    awkward = {"GBK": "乗", "GB18030": "乗", "BIG5": "功"}.get(encoding, "表")
    rng = random.Random(encoding)
    accepted = 0
    for _ in range(600):
        text = random_text(rng).replace("表", awkward).encode(python_codec(encoding), "ignore")
        reply = client.exchange(wire.message(b"Q", text + b"\0"))
        statement = classify(text, dialect_for(encoding, standard))
        if "E" not in reply.tags:
            accepted += 1
            assert statement.kind != "unknown", text
            assert statement.count == reply.tags.count("C"), text
    assert accepted > 150


@pytest.fixture
def db_with_table(db):
    db.execute("create table t (begin int)")
    return db


@pytest.mark.parametrize("standard", ["on", "off"])
def test_quoted_text_comes_back_as_it_was(db, standard):
    connection = db.connect(options=f"-c standard_conforming_strings={standard}")
    text = "a'\\'\"; --\n表$$"
    cursor = connection.execute(f"select {literal(text)} as {identifier(text)}")
    assert (cursor.fetchone()[0], cursor.description[0].name) == (text, text)


def test_every_encoding_of_the_server_has_a_codec(db):
    encodings = db.rows("select pg_encoding_to_char(n) from generate_series(0, 41) n")
    lacking = {
        name
        for (name,) in encodings
        if b"a".decode(python_codec(name)) and python_codec(name) == "ascii"
    }
    assert lacking == {"EUC_TW", "MULE_INTERNAL"}


def test_rewritten_settings_work_on_the_server(db):
    connection = db.connect()

    def run(sql):
        return connection.execute(classify(sql.encode()).rewritten)

    for sql, name, value in [
        ("""SET "Query_Group" TO 'etl'""", "query_group", "etl"),
        ("set priority -2", "priority", "-2"),
        ("set priority/**/3", "priority", "3"),
        ("set priority reset", "priority", ""),
        ("set serviceclass High", "serviceclass", "high"),
        ("select set_config('wlm_query_slot_count', '3', false)", "wlm_query_slot_count", "3"),
    ]:
        run(sql)
        assert run(f"show {name}").fetchone() == (value,)


def test_what_clients_ask_of_the_catalog_is_light(db):
    db.execute("""
        create type mood as enum ('a');
        create table t (id serial primary key, m mood[], up int references t check (up > 0));
        create view v as table t;
        create publication everything for table t;
        create policy mine on t using (true);
        alter database test set log_statement = 'all';
    """)
    start = len(db.cluster.log())
    url = db.url("postgres")
    for command in PSQL_COMMANDS.split("|"):
        db.psql("-c", command, user="postgres")
    subprocess.run([db.cluster.bin / "pg_dump", "-s", url], check=True, stdout=subprocess.DEVNULL)
    asyncio.run(introspect_with_asyncpg(url))
    engine = sqlalchemy.create_engine("postgresql+psycopg://", creator=lambda: psycopg.connect(url))
    sqlalchemy.MetaData().reflect(engine, views=True)
    engine.dispose()

    entries = re.split(r"\n(?!\t)", db.cluster.log()[start:])
    found = (re.search(r"LOG:  (?:statement|execute [^:]*): (.*)", each, re.S) for each in entries)
    statements = {match[1]: classify(match[1].encode()) for match in found if match}
    assert len(statements) > 80
    heavy = [sql for sql, statement in statements.items() if not statement.light]
    assert [sql for sql in heavy if not sql.startswith(("LOCK TABLE", "EXECUTE"))] == []


async def introspect_with_asyncpg(url):
    connection = await asyncpg.connect(url)
    await connection.fetch("select $1::mood[]", ["a"])
    await connection.reset()
    await connection.close()
