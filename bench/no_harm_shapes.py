"""The shapes of work in bench.no_harm: classes of clients, which each repeat one operation."""

import asyncio
import io
import itertools
from collections.abc import Callable
from random import choice, randrange
from typing import NamedTuple

ACCOUNTS = 100_000
SETUP = f"""
CREATE TABLE account AS SELECT id, 0 AS balance, md5(id::text) AS note
FROM generate_series(1, {ACCOUNTS}) id;
ALTER TABLE account ADD PRIMARY KEY (id);
CREATE TABLE branch (id int PRIMARY KEY, balance int);
INSERT INTO branch SELECT generate_series(1, 10), 0;
CREATE TABLE ledger (account int, amount int, note text);
CREATE TABLE job (id bigserial PRIMARY KEY, payload text);
CREATE PROCEDURE settle(first int) LANGUAGE plpgsql AS $$ BEGIN
    FOR step IN 0..9 LOOP
        UPDATE account SET balance = balance + 1
        WHERE id BETWEEN first + step * 200 AND first + step * 200 + 199;
        COMMIT;
    END LOOP;
END $$;
CREATE SCHEMA archive;
DO $$ BEGIN FOR n IN 1..30 LOOP
    EXECUTE format('CREATE TABLE archive.t%s AS SELECT * FROM account WHERE id <= 2000', n);
    EXECUTE format('ALTER TABLE archive.t%s ADD PRIMARY KEY (id)', n);
END LOOP; END $$;
VACUUM ANALYZE
"""
RESET = "TRUNCATE ledger, job; VACUUM account, branch"
ROWS = "".join(f"{n}\t{n % 97}\tloaded row {n}\n" for n in range(100_000)).encode()

_numbers = itertools.count()


class Clients(NamedTuple):
    name: str
    count: int
    operation: Callable  # a coroutine function of a client (see bench.no_harm.Client)
    goal: float = 0.8


def counting(rows, alias="g"):
    return f"SELECT count(*) FROM (SELECT generate_series(1, {round(rows)})) {alias}"


def read(*lengths, alias="g"):
    """Takes one of so many seconds on a free core."""

    async def operation(client):
        await client.run(counting(choice(lengths) * client.rows_per_second, alias))

    return operation


def _account():
    return randrange(1, ACCOUNTS)


async def lookup(client):
    await client.run(f"SELECT balance FROM account WHERE id = {_account()}")


async def new_lookup(client):
    await client.run(f"SELECT balance AS b{next(_numbers)} FROM account WHERE id = {_account()}")


async def transfer(client):
    account = _account()
    await client.run(
        "BEGIN",
        f"UPDATE account SET balance = balance + 1 WHERE id = {account}",
        f"SELECT balance FROM account WHERE id = {account}",
        f"UPDATE branch SET balance = balance + 1 WHERE id = {1 + account % 10}",
        f"INSERT INTO ledger VALUES ({account}, 1)",
        "COMMIT",
    )


async def count_up(client):
    await client.run("UPDATE branch SET balance = balance + 1 WHERE id = 1")


async def long_transaction(client):
    await client.run("BEGIN")
    await count_up(client)
    for _ in range(15):
        await lookup(client)
    await client.run("COMMIT")


async def thoughtful_transaction(client):
    await client.run("BEGIN", f"SELECT FROM branch WHERE id = {randrange(1, 11)} FOR UPDATE")
    await asyncio.sleep(0.05)
    await client.run(f"INSERT INTO ledger VALUES ({_account()}, 1)", "COMMIT")


async def work_on_job(client):
    await client.run(
        "INSERT INTO job (payload) VALUES ('work')",
        "BEGIN",
        "DELETE FROM job WHERE id = (SELECT id FROM job ORDER BY 1 LIMIT 1 FOR UPDATE SKIP LOCKED)",
    )
    await asyncio.sleep(0.01)
    await client.run("COMMIT")


async def poll(client):
    await client.run("SELECT pg_sleep(1)")


async def migrate(client):
    table = f"model_{next(_numbers)}"
    await client.run(
        "BEGIN",
        f"CREATE TABLE {table} (id int PRIMARY KEY)",
        f"ALTER TABLE {table} ADD name text",
        f"INSERT INTO {table} SELECT id, note FROM account WHERE id < 500",
        f"CREATE INDEX ON {table} (name)",
        f"DROP TABLE {table}",
        "COMMIT",
    )


async def migrate_under_lock(client):
    holder = await client.second_connection()
    await holder.execute("SELECT pg_advisory_lock(1)")
    await migrate(client)
    await holder.execute("SELECT pg_advisory_unlock(1)")


async def dump(client):
    await client.program("pg_dump", "--schema=archive", "--file=/dev/null")


async def restore(client):
    await client.program("pg_restore", "--clean", client.archive)


async def export(client):
    await client.run("BEGIN", "DECLARE rows CURSOR FOR SELECT * FROM account")
    await client.run(*["FETCH 2000 FROM rows"] * 20, "COMMIT")


async def load(client):
    await client.connection.copy_to_table("ledger", source=io.BytesIO(ROWS))


async def call(client):
    await client.run(f"CALL settle({2000 * randrange(ACCOUNTS // 2000)})")


async def visit(client):
    connection = await client.connect()
    await connection.execute(f"SELECT balance FROM account WHERE id = {_account()}")
    await connection.close()


FLOOD = Clients("flood", 6, read(0.25, alias="flood"))
SHAPES = {
    "lookups": [Clients("lookups", 16, lookup)],
    "new-text": [Clients("lookups", 16, new_lookup)],
    "connect-each-time": [Clients("visits", 4, visit)],
    "transfers": [Clients("transfers", 16, transfer)],
    "hot-row": [Clients("updates", 16, count_up)],
    "hot-row-transactions": [Clients("transactions", 12, long_transaction)],
    "think-time": [Clients("transactions", 32, thoughtful_transaction)],
    "job-queue": [Clients("jobs", 16, work_on_job)],
    "long-polls": [Clients("polls", 200, poll)],
    "migration": [Clients("migrations", 1, migrate)],
    "migration-lock": [Clients("migrations", 8, migrate_under_lock)],
    "dump": [Clients("dumps", 1, dump)],
    "restore": [Clients("restores", 1, restore)],
    "cursor-export": [Clients("exports", 4, export)],
    "bulk-load": [Clients("loads", 4, load)],
    "procedures": [Clients("calls", 8, call)],
    "reads-5ms": [Clients("reads", 16, read(0.005))],
    "reads-50ms": [Clients("reads", 64, read(0.05), 0.95)],
    "reads-500ms": [Clients("reads", 6, read(0.5))],
    "reads-5s": [Clients("reads", 1, read(5))],
    "one-text-any-length": [Clients("reads", 12, read(0.002, 0.002, 0.02, 0.2))],
    "mixed-lengths": [
        Clients("5 ms", 4, read(0.005, alias="a")),
        Clients("50 ms", 4, read(0.05, alias="b")),
        Clients("300 ms", 4, read(0.3, alias="c")),
    ],
}
