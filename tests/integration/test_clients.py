"""Real clients work unchanged through a queue of one slot that others are fighting for."""

import asyncio
import signal
import subprocess

import asyncpg
import psycopg
import pytest
import sqlalchemy
from sqlalchemy import orm

from bench.pgbouncer import PgBouncer
from pgwlm.cli.sandbox.cluster import connection_url
from pgwlm.cli.sandbox.host import clean_environment
from tests.harness import PASSWORD, background, require
from tests.harness.programs import run
from tests.harness.waiting import cancel_once
from tests.integration.contention import ONE_SLOT, contended, full, one_slot

SHOP = """
CREATE TYPE mood AS ENUM ('sad', 'glad');
CREATE DOMAIN price AS numeric(8, 2) CHECK (VALUE >= 0);
CREATE TABLE customers (id serial PRIMARY KEY, name text NOT NULL UNIQUE, mood mood DEFAULT 'glad');
CREATE TABLE orders (
    id int GENERATED ALWAYS AS IDENTITY, customer int REFERENCES customers, total price, notes jsonb
) PARTITION BY HASH (id);
CREATE TABLE orders_0 PARTITION OF orders FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE orders_1 PARTITION OF orders FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE INDEX ON orders (customer) WHERE total > 10;
CREATE FUNCTION unchanged() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
CREATE TRIGGER unchanged BEFORE UPDATE ON customers FOR EACH ROW EXECUTE FUNCTION unchanged();
CREATE POLICY everyone ON customers USING (true);
CREATE STATISTICS together ON name, mood FROM customers;
COMMENT ON TABLE customers IS 'Who buys';
INSERT INTO customers (name) SELECT 'é' || n FROM generate_series(1, 100) n;
INSERT INTO orders (customer, total) SELECT 1 + n % 100, n % 50 FROM generate_series(1, 2000) n;
CREATE VIEW big_orders AS SELECT * FROM orders WHERE total > 40;
CREATE MATERIALIZED VIEW totals AS SELECT customer, sum(total) FROM orders GROUP BY 1;
"""
DESCRIBE = r"""
\d \d+:customers \d+:orders \d:orders_0 \d+:big_orders \d:totals \d:customers_id_seq
\d:customers_pkey \dt+ \di+ \dv \dm \ds \dP+ \df+ \sf:unchanged \sv:big_orders \dT+ \dD \dn+ \du
\dp \ddp \dx \dX \db \l \dconfig:jit \dd \dy \dRp \des \dl \drds
"""


@pytest.fixture(params=["own backends", "pooled"])
def p(request, db, proxy):
    db.connect().execute(SHOP)
    with one_slot(proxy, request.param == "pooled") as running:
        yield running


def test_psql_describes_everything_while_the_queue_is_full(db, p):
    script = "\n".join(DESCRIBE.split()).replace(":", " ")
    if db.cluster.version < 15:
        script = script.replace(r"\dconfig jit", "")
    options = {"input": script, "check": True}
    with full(db, p):
        shown = p.psql("-v", "ON_ERROR_STOP=1", **options).stdout
    assert "Who buys" in shown
    assert shown == db.psql("-v", "ON_ERROR_STOP=1", **options).stdout


def test_psql_scripts_copies_and_large_objects(db, p, tmp_path):
    (tmp_path / "blob").write_bytes(blob := bytes(range(256)) * 100)
    script = r"""
        \copy (TABLE orders) to orders.csv csv
        CREATE TEMP TABLE again (LIKE orders);
        \copy again from orders.csv csv
        SELECT count(*) FROM (TABLE orders INTERSECT TABLE again) same;
        \lo_import blob
        \lo_export :LASTOID exported
        \set FETCH_COUNT 40
        SELECT name FROM customers ORDER BY id;
        \unset FETCH_COUNT
        \set ON_ERROR_ROLLBACK on
        BEGIN;
        INSERT INTO customers (name) VALUES ('é1');
        INSERT INTO customers (name) VALUES ('new') RETURNING name \; SELECT 'both';
        COMMIT;
    """
    with contended(db, p):
        done = p.psql("-q", input=script, cwd=tmp_path, env={"PGCLIENTENCODING": "UTF8"})
    names = [f"é{n}" for n in range(1, 101)]
    first = ["new"] if db.cluster.version >= 15 else []  # older psql shows only the last result
    assert done.stdout.split() == ["2000", *names, *first, "both"]
    assert (done.stderr.count("ERROR"), "duplicate key" in done.stderr) == (1, True)
    assert (tmp_path / "exported").read_bytes() == blob
    assert db.value("SELECT count(*) FROM customers") == 101


def test_ctrl_c_in_psql_while_it_waits(db, p):
    command = [db.cluster.bin / "psql", "-XAt", "-c", "DELETE FROM orders", p.url()]
    with (
        full(db, p),
        subprocess.Popen(command, stderr=subprocess.PIPE, env=clean_environment()) as psql,
    ):
        p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
        psql.send_signal(signal.SIGINT)
        assert b"canceling statement due to user request" in psql.communicate()[1]
    assert db.value("SELECT count(*) FROM orders") == 2000


def test_psycopg(db, p):
    client = p.connect(autocommit=False)
    insert = "INSERT INTO customers (name) VALUES (%s) RETURNING name"
    with contended(db, p):
        with client.pipeline():
            cursors = [client.execute(insert, [f"piped {n}"]) for n in range(20)]
            client.commit()
        assert [each.fetchone() for each in cursors] == [(f"piped {n}",) for n in range(20)]

        with pytest.raises(psycopg.errors.UniqueViolation), client.transaction():
            client.cursor().executemany(insert, [["lost"], ["é1"], ["skipped"]])

        for with_hold in (False, True):
            with client.cursor("server", withhold=with_hold, scrollable=True) as cursor:
                cursor.itersize = 30
                cursor.execute("SELECT id FROM customers WHERE id <= %s ORDER BY id", [100])
                if with_hold:
                    client.commit()
                assert [n for (n,) in cursor] == list(range(1, 101))
                cursor.scroll(4, "absolute")
                assert cursor.fetchone() == (5,)

        with client.cursor().copy("COPY customers (name) FROM STDIN (FORMAT binary)") as copy:
            copy.write_row(["copied"])
        streamed = client.cursor().stream("SELECT generate_series(1, %s::int)", [999], binary=True)
        assert sum(n for (n,) in streamed) == 499500
        client.commit()
    assert db.value("SELECT count(*) FROM customers") == 121


def test_asyncpg(db, p):
    async def work():
        client = await asyncpg.connect(p.url())
        assert await client.fetchval("SELECT $1::int FROM customers LIMIT 1", 7) == 7
        insert = "INSERT INTO customers (name, mood) VALUES ($1, $2)"
        await client.executemany(insert, [(f"many {n}", "sad") for n in range(3000)])
        with pytest.raises(asyncpg.UniqueViolationError):  # the whole call is atomic
            await client.executemany(insert, [(f"é{n}", "sad") for n in range(3000, 0, -1)])
        copied = [(f"copied {n}", "sad") for n in range(500)]
        await client.copy_records_to_table("customers", records=copied, columns=["name", "mood"])
        async with client.transaction():
            cursor = client.cursor("SELECT id FROM orders ORDER BY id", prefetch=300)
            assert [row["id"] async for row in cursor] == list(range(1, 2001))
        await cancel_once(lambda: db.active("pg_sleep(60)"), client.execute("SELECT pg_sleep(60)"))
        await client.close()

        async with asyncpg.create_pool(p.url(), min_size=1, max_size=4) as pool:
            count = "SELECT count(*) FROM customers WHERE mood = $1"
            counts = [pool.fetchval(count, mood) for mood in ["sad", "glad"] * 4]
            assert await asyncio.gather(*counts) == [3500, 100] * 4

    with contended(db, p):
        asyncio.run(work())


def test_asyncpg_looks_up_types_listens_and_resets_while_the_queue_is_full(db, p):
    async def work():
        async with asyncpg.create_pool(p.url(), min_size=1) as pool, pool.acquire() as client:
            statement = await client.prepare("SELECT array[mood], total FROM customers, orders")
            assert [each.type.name for each in statement.get_attributes()] == ["mood[]", "numeric"]
            assert await client.fetchval("SELECT $1::mood[]", ["sad"]) == ["sad"]
            heard = asyncio.Queue()
            await client.add_listener("news", listener := lambda *event: heard.put_nowait(event[3]))
            db.execute("NOTIFY news, 'hello'")
            assert await asyncio.wait_for(heard.get(), 20) == "hello"
            await client.remove_listener("news", listener)

    with full(db, p):
        asyncio.run(work())


def engine_for(endpoint, cleanup):
    url = endpoint.url().replace("postgresql:", "postgresql+psycopg:")
    engine = sqlalchemy.create_engine(url, pool_pre_ping=True)
    cleanup.callback(engine.dispose)
    return engine


def test_sqlalchemy(db, p, cleanup):
    def reflect(engine):
        metadata = sqlalchemy.MetaData()
        metadata.reflect(engine, views=True)
        return metadata

    def definitions(metadata):
        return [str(sqlalchemy.schema.CreateTable(each)) for each in metadata.sorted_tables]

    class Customer:
        def __init__(self, name):
            self.name = name

    engine = engine_for(p, cleanup)
    with full(db, p):
        metadata = reflect(engine)
    assert definitions(metadata) == definitions(reflect(engine_for(db, cleanup)))

    orm.registry().map_imperatively(Customer, metadata.tables["customers"])
    with contended(db, p), orm.Session(engine) as session:
        session.add_all(added := [Customer(f"orm {n}") for n in range(50)])
        session.flush()
        assert [each.id for each in added] == list(range(101, 151))
        with pytest.raises(sqlalchemy.exc.IntegrityError), session.begin_nested():
            session.add(Customer("é1"))
        session.get(Customer, 1, with_for_update=True).mood = "sad"
        session.commit()
        everyone = sqlalchemy.select(Customer).order_by("id").execution_options(yield_per=40)
        assert [each.mood for each in session.scalars(everyone)] == ["sad"] + ["glad"] * 149


def test_pgbench(db, proxy):
    p = proxy(ONE_SLOT)
    p.pgbench("-iq", check=True)
    with contended(db, p):
        for mode in ("simple", "extended", "prepared"):
            done = p.pgbench("-nS", "-c4", "-t10", "-M", mode, check=True)
            assert "processed: 40/40" in done.stdout
    # Every one of these transactions wants the same row, as well as the slot.
    assert "processed: 20/20" in p.pgbench("-n", "-c4", "-t5", "-Mprepared", check=True).stdout
    (sums,) = db.rows(
        "SELECT count(*), sum(delta), (SELECT sum(abalance) FROM pgbench_accounts),"
        " (SELECT sum(bbalance) FROM pgbench_branches) FROM pgbench_history"
    )
    assert sums == (20, sums[1], sums[1], sums[1])


def test_parallel_dump_and_restore(db, p, tmp_path):
    def dump(dbname):
        lines = run(programs / "pg_dump", db.url(dbname=dbname), check=True).stdout.splitlines()
        return [line for line in lines if "restrict " not in line]  # those hold a random key

    programs = db.cluster.bin
    db.execute("CREATE DATABASE restored OWNER alice")
    db.connect().execute("SELECT lo_from_bytea(0, 'a large object')")
    archive, admin = tmp_path / "archive", "postgres"
    with contended(db, p, admin):
        run(
            programs / "pg_dump", "-j4", "-Fd", "--no-sync", "-f", archive, p.url(admin), check=True
        )
        run(programs / "pg_restore", "-j4", "-d", p.url(admin, "restored"), archive, check=True)
    restored = dump("restored")
    assert len(restored) > 2000
    assert restored == dump("test")


def test_a_base_backup_needs_no_slot(new_db, proxy, tmp_path):
    db = new_db()
    p = proxy(ONE_SLOT, db=db)
    options = ("--checkpoint=fast", "--no-sync", "--wal-method=stream", "-D", tmp_path)
    with full(db, p):
        run(db.cluster.bin / "pg_basebackup", *options, "-d", p.url("postgres"), check=True)
    assert "verified" in run(db.cluster.bin / "pg_verifybackup", tmp_path, check=True).stdout


@pytest.mark.parametrize("mode", ["session", "transaction"])
def test_pgbouncer_in_front(db, proxy, cleanup, mode):
    require("pgbouncer")
    db.execute("CREATE TABLE t (client int, n int, work_mem text)")
    p = proxy(ONE_SLOT + '[[queue]]\nname = "etl"\nquery_group = "etl"\nquery_concurrency = 1')
    settings = {"pool_mode": mode, "default_pool_size": 2}
    bouncer = cleanup.enter_context(PgBouncer(p.port, {"alice": PASSWORD}, settings))
    url = connection_url(bouncer.port, "alice", db.name, PASSWORD)

    def work(number):
        insert = "INSERT INTO t VALUES (%s, %s, current_setting('work_mem'))"
        with psycopg.connect(url, prepare_threshold=None) as client:
            for n in range(6):
                if n % 2:
                    client.execute("SET LOCAL query_group = 'etl'")
                client.execute(insert, [number, n])
                client.commit()

    with contended(db, p):
        for each in [background(work, number) for number in range(4)]:
            each.result()
    # Neither a label nor a queue's setting stays on a pooled connection for the next client.
    expected = [(client, n, "4MB" if n % 2 else "7MB") for client in range(4) for n in range(6)]
    assert db.rows("SELECT * FROM t ORDER BY 1, 2") == expected

    with full(db, p), psycopg.connect(url, autocommit=True) as client:
        waiting = background(client.execute, "DELETE FROM t")
        p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
        client.cancel_safe()
        with pytest.raises(psycopg.errors.QueryCanceled):
            waiting.result()
    assert db.value("SELECT count(*) FROM t") == 24
