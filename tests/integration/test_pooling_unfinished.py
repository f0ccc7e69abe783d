"""Clients that idle or die in the middle of something cost a shared pool no backend."""

import asyncio

import asyncpg
import pytest

from tests.harness import wait_until, wire
from tests.integration.test_pooling import BOTH, pool, value

PID = "SELECT pid FROM pg_stat_activity WHERE usename = 'alice'"
INSERT = wire.extended("INSERT INTO t VALUES (1)")
COPY = "COPY t FROM STDIN"
ROW = wire.copy_data("1\n")
LONG = 3 << 20


@BOTH
@pytest.mark.parametrize("name", ["", "s"])
@pytest.mark.parametrize("opening", ["", "BEGIN ISOLATION LEVEL REPEATABLE READ"])
def test_a_batch_that_has_only_prepared_goes_on_on_any_backend(db, proxy, mode, name, opening):
    def transcript(client, other):
        replies = client.query(opening)
        client.send(wire.parse("SELECT $1::int + 1", name), wire.describe("S", name), wire.FLUSH)
        replies += client.read_until("T")
        assert other.exchange(wire.extended("SELECT 7"), wire.SYNC).rows == [("7",)]
        replies += client.exchange(wire.bind([1], name), wire.execute(), wire.SYNC)
        return replies + client.query("SHOW transaction_isolation")

    p = proxy(pool(mode, 1))
    assert transcript(p.wire(), p.wire()) == transcript(db.wire(), db.wire())


def test_asyncpg_clients_that_prepare_and_idle_leave_room_for_more(proxy):
    async def work(url):
        clients = [await asyncpg.connect(url) for _ in range(4)]
        prepared = [await each.prepare(f"SELECT {n}") for n, each in enumerate(clients)]
        assert [await each.fetchval() for each in prepared] == [0, 1, 2, 3]
        for client in clients:
            await client.close()

    asyncio.run(work(proxy(pool("transaction", 2)).url()))


@pytest.mark.parametrize("ending", [wire.FLUSH, wire.SYNC])
def test_an_unnamed_statement_too_long_to_carry_keeps_its_backend(proxy, ending):
    p = proxy(pool("transaction", 1, seconds=1))
    client, other = p.wire(), p.wire()
    client.send(wire.parse(f"SELECT 1 {' ' * LONG} + 1"), ending)
    client.read_until("Z" if ending == wire.SYNC else "1")
    other.send(wire.query("SELECT 1"))
    assert other.read_until("ZE").sqlstate == "53300"
    assert client.exchange(wire.bind(), wire.execute(), wire.SYNC).rows == [("2",)]


# What is sent, the reply that is then awaited, and what is sent last.
UNFINISHED = {
    "copy": (wire.query(COPY), "G", ROW),
    "copy in a transaction": (wire.query(f"BEGIN; {COPY}; COMMIT"), "G", ROW),
    "extended copy": (wire.extended(COPY) + wire.SYNC, "G", ROW),
    "copy with its end marker": (wire.query(COPY), "G", wire.copy_data("1\n\\.\n")),
    "copy and goodbye": (wire.query(COPY), "G", ROW + wire.TERMINATE),
    "copy and nonsense": (wire.query(COPY), "G", ROW + b"d\0\0\0\0"),
    "cut row": (wire.query(COPY), "G", ROW + ROW[:-1]),
    "cut row of a failed copy": (wire.query(COPY) + wire.copy_data("x\n") + ROW[:-1], "Z", b""),
    "copy without a sync": (wire.extended(COPY), "G", ROW + wire.COPY_DONE),
    "parse": (wire.parse("TABLE t", "s") + wire.FLUSH, "1", b""),
    "half a batch": (INSERT + wire.FLUSH, "C", b""),
    "half a batch and goodbye": (INSERT + wire.FLUSH, "C", INSERT + wire.TERMINATE),
    "half a failed batch": (INSERT + wire.extended("nonsense") + wire.FLUSH, "E", b""),
    "pipeline": (INSERT + wire.SYNC + wire.extended("BEGIN") + INSERT, "Z", INSERT[:-3]),
    "cut query": (INSERT + wire.FLUSH, "C", wire.query("COMMIT" + " " * LONG)[:-1]),
    "cut bind": (INSERT + wire.parse("SELECT $1") + wire.FLUSH, "C", wire.bind(["x" * LONG])[:-9]),
}


@pytest.mark.parametrize("case", UNFINISHED)
def test_what_a_client_leaves_unfinished_is_undone_and_its_backend_kept(db, proxy, table, case):
    def leave(client):
        first, awaited, last = UNFINISHED[case]
        client.send(first)
        client.read_until(awaited)
        client.send(last)
        client.close()

    leave(direct := db.wire())
    wait_until(lambda: not db.rows(f"SELECT FROM pg_stat_activity WHERE pid = {direct.pid}"))
    committed = table()
    p = proxy(pool("transaction", 1))
    leaver, stayer = p.wire(), p.wire()
    wait_until(lambda: len(db.rows(PID)) == 1)
    before = db.rows(PID)
    leave(leaver)
    assert value(stayer, "SELECT count(*) FROM t") == str(2 * committed)
    assert stayer.exchange(wire.parse("TABLE t", "s"), wire.SYNC).tags == "1Z"
    assert db.rows(PID) == before
