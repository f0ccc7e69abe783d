"""Generated conversations must read the same through the proxy as they do direct."""

import itertools
import random
import socket
import threading
import time

import pytest

from tests.harness import background, wait_until, wire
from tests.integration.contention import crowded, pooled

POLICY = """
memory = "1GB"
wait_notice_after = 0

[[queue]]
name = "first"
user_group = "alice"
query_concurrency = 1
memory_percent_to_use = 10
settings = { jit = "off" }
[[queue.rules]]
rule_name = "hop"
predicate = "query_execution_time > 5ms"
action = "hop"
hop_to = "second"
[[queue.rules]]
rule_name = "plan"
predicate = "scan_row_count > 1000000"
action = "log"

[[queue]]
name = "second"
query_concurrency = 1
memory_percent_to_use = 50
"""

# SQL, and the parameters that it takes.
STATEMENTS = [
    ("", 0),
    ("SELECT 1", 0),
    ("SELECT n FROM t ORDER BY n", 0),
    ("SELECT n, pg_sleep(0.03) FROM generate_series(1, 1) n", 0),
    ("SELECT count(*), pg_sleep(0.03) FROM t", 0),
    ("SELECT count(*), pg_sleep(0.03) FROM t WHERE n > $1::int", 1),
    ("SELECT repeat('é', 3000), n FROM generate_series(1, 7) n", 0),
    ("SELECT 1 / (3 - n) FROM generate_series(1, 5) n", 0),
    ("SELECT nextval('s'), pg_sleep(0.03)", 0),
    ("SELECT relname FROM pg_class WHERE relname = 't'", 0),
    ("SELEKT", 0),
    ("SELECT * FROM missing", 0),
    ("INSERT INTO t VALUES ($1) RETURNING n", 1),
    ("INSERT INTO t SELECT nextval('s') FROM pg_sleep(0.02)", 0),
    ("DELETE FROM t WHERE n % 3 = 0", 0),
    ("COPY (SELECT n FROM t ORDER BY n) TO STDOUT", 0),
    ("DO $$ BEGIN RAISE NOTICE 'hello'; INSERT INTO t VALUES (5); END $$", 0),
    ("CALL commits()", 0),
    ("VACUUM t", 0),
    ("BEGIN", 0),
    ("BEGIN ISOLATION LEVEL REPEATABLE READ", 0),
    ("BEGIN ISOLATION LEVEL SERIALIZABLE", 0),
    ("SET default_transaction_isolation = 'repeatable read'", 0),
    ("COMMIT", 0),
    ("ROLLBACK", 0),
    ("ROLLBACK", 0),
    ("SAVEPOINT a", 0),
    ("ROLLBACK TO a", 0),
    ("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", 0),
    ("SET work_mem = '5MB'", 0),
    ("SELECT current_setting('geqo_threshold'), '2020-01-02'::date", 0),
    ("SET LOCAL search_path = public", 0),
    ("SET application_name = 'other'", 0),
    ("SET client_encoding = 'LATIN1'", 0),
    ("SET ROLE alice", 0),
    ("RESET ALL", 0),
    ("DISCARD ALL", 0),
    ("DEALLOCATE ALL", 0),
    ("PREPARE one AS INSERT INTO t VALUES (9)", 0),
    ("DECLARE c CURSOR FOR SELECT generate_series(1, 5)", 0),
    ("DECLARE h CURSOR WITH HOLD FOR SELECT generate_series(1, 5)", 0),
    ("FETCH 2 FROM c", 0),
    ("FETCH 2 FROM h", 0),
    ("CLOSE ALL", 0),
]
PLAIN = [sql for sql, parameters in STATEMENTS if not parameters]
NAMES = ["", "", "one", "two"]
PORTALS = ["", "", "p", "c"]
END = "the end"


def simple(chance):
    return [wire.query("; ".join(chance.choices(PLAIN, k=chance.choice([1, 1, 1, 2, 3]))))]


def ordinary(chance):
    """As drivers send it."""
    messages = []
    for _ in range(chance.choice([1, 1, 1, 2, 3])):
        sql, parameters = chance.choice(STATEMENTS)
        name, portal = chance.choice(NAMES), chance.choice(PORTALS[:3])
        if name:
            messages.append(wire.close("S", name))
        messages.append(wire.parse(sql, name))
        if chance.random() < 0.3:
            messages += [wire.describe("S", name), wire.FLUSH]
        messages.append(wire.bind([chance.randrange(9)] * parameters, name, portal))
        messages += [wire.describe("P", portal), wire.execute(portal, chance.choice([0, 0, 2]))]
        if chance.random() < 0.2:
            messages += [wire.FLUSH, wire.execute(portal, 2)]
    return [*messages, wire.SYNC]


def arbitrary(chance):
    makers = [
        lambda: wire.parse(chance.choice(PLAIN), chance.choice(NAMES)),
        lambda: wire.bind((), chance.choice(NAMES), chance.choice(PORTALS)),
        lambda: wire.execute(chance.choice(PORTALS), chance.choice([0, 1])),
        lambda: wire.describe(chance.choice("SP"), chance.choice(NAMES)),
        lambda: wire.close(chance.choice("SP"), chance.choice(NAMES + PORTALS)),
        lambda: wire.extended(chance.choice(PLAIN)),
        lambda: wire.query(chance.choice(PLAIN)),
        lambda: wire.function_call(177, [1, 2]),  # int4pl
        lambda: wire.copy_data("stray"),
        lambda: wire.FLUSH,
        lambda: wire.SYNC,
    ]
    return [*(chance.choice(makers)() for _ in range(chance.randint(1, 5))), wire.SYNC]


def copy_in(chance):
    sql = f"COPY {chance.choice(['t', 't', 'missing'])} FROM STDIN"
    data = [wire.copy_data(chance.choice(["1\n", "2\n", "3\n4\n", "x\n"])) for _ in range(2)]
    end = chance.choice([wire.COPY_DONE, wire.COPY_DONE, wire.copy_fail("changed my mind")])
    if chance.random() < 0.5:
        return [wire.query(sql), *data, end]
    return [wire.extended(sql), wire.SYNC, *data, end, wire.SYNC]


def synced(unit):
    """With a Sync before each Query or FunctionCall that would be in mid-batch."""
    first, *rest = unit
    return [first, *(wire.SYNC + each if each[:1] in b"QF" else each for each in rest)]


def conversation(seed, halting, version):
    """Pieces to send, each with the pause that follows it."""
    chance = random.Random(seed)
    units = chance.choices([simple, ordinary, arbitrary, copy_in], [4, 4, 2, 1], k=12)
    made = [unit(chance) for unit in units]
    if version >= 18:  # there, an Execute before such a message makes a later one fail with XX000
        made = list(map(synced, made))
    messages = [message for unit in made for message in unit]
    messages += map(wire.query, ["ROLLBACK", "SELECT n FROM t ORDER BY n", f"SELECT '{END}'"])
    data = b"".join(messages)
    boundaries = [sum(map(len, messages[:count])) for count in range(len(messages))]
    if halting:  # a client that has sent its next batch already does not move
        return [(b"".join(unit), 0.008) for unit in [*made, messages[-3:]]]
    cuts = sorted({*chance.sample(range(len(data)), 12), *chance.sample(boundaries, 8)})
    pieces = [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
    return [(piece, chance.choice([0, 0.001, 0.01])) for piece in pieces]


def transcript(db, endpoint, seed, halting=False):
    db.execute("TRUNCATE t; ALTER SEQUENCE s RESTART")
    client = endpoint.wire()
    for piece, pause in conversation(seed, halting, db.cluster.version):
        client.send(piece)
        time.sleep(pause)  # to vary how the bytes arrive; no outcome depends on it
    replies = client.read_until()
    while (END,) not in replies.rows:
        replies += client.read_until()
    client.close()
    return replies, committed(db)


def committed(db):
    return db.rows("SELECT n FROM t ORDER BY n")


def create(db):
    db.execute("CREATE TABLE t (n int); CREATE SEQUENCE s")
    db.execute("CREATE PROCEDURE commits() LANGUAGE plpgsql AS 'BEGIN COMMIT; END'")


@pytest.mark.parametrize("mode", ["auto", "transaction"])
def test_transcripts_match_when_each_free_backend_is_taken_at_once(db, proxy, mode, seeds=30):
    create(db)
    p = proxy(pooled(mode, 2) + POLICY)
    with crowded(p, 4):
        for seed in range(2000, 2000 + seeds):
            assert transcript(db, p, seed, True) == transcript(db, db, seed, True), f"seed {seed}"


@pytest.mark.parametrize("first_seed", [0, 1000])
def test_transcripts_match(db, proxy, first_seed, conversations=30):
    create(db)
    db.role("bob")
    p = proxy(POLICY)
    done = threading.Event()

    def compete(user):
        rival = p.connect(user)
        while not done.wait(0.01):
            rival.execute("SELECT pg_sleep(0.015)")

    rivals = [background(compete, user) for user in ("alice", "bob")]
    try:
        for seed in range(first_seed, first_seed + conversations):
            assert transcript(db, p, seed) == transcript(db, db, seed), f"seed {seed}"
    finally:
        done.set()
    for rival in rivals:
        rival.result()
    assert "hop(restart)" in p.settled_log()
    assert p.metric("pgwlm_queue_wait_seconds_sum") > 0


LEVELS = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"]
CHANGES = [
    "TRUNCATE t; INSERT INTO t VALUES (7), (8)",
    "UPDATE t SET n = n + 1",
    "ALTER TABLE t ALTER n TYPE bigint",
]
RESET = "ALTER TABLE t ALTER n TYPE int; DELETE FROM t; INSERT INTO t VALUES (1)"
WAITING = """
wait_notice_after = "60ms"
http_token = "open-sesame"
[[queue]]
name = "q"
auto_wlm = true
[[queue.rules]]
rule_name = "plan"
predicate = "scan_row_count > 1000000"
action = "log"
"""


def unplanned(number):
    """Statements that the proxy has never seen, so that it wants their plans."""
    where = f"EXISTS (SELECT 1 AS a{number})"
    return [
        wire.query(f"SELECT n FROM t WHERE {where} ORDER BY n"),
        wire.extended(f"SELECT n FROM t WHERE {where} AND n > $1 ORDER BY n", [0]) + wire.SYNC,
        wire.query(f"UPDATE t SET n = n * 10 WHERE {where} RETURNING n"),
    ]


@pytest.mark.parametrize("level", LEVELS)
def test_waiting_behind_a_change_is_the_same_as_being_sent_after_it(db, proxy, table, level):
    p = proxy(WAITING)
    direct, proxied = db.wire(), p.wire()

    def operate(verb):
        assert (
            p.get(f"/api/queues/q/{verb}", {"Authorization": "Bearer open-sesame"}, b"{}")[0] == 200
        )

    cases = itertools.product(CHANGES, range(3), ["", "SELECT count(*) FROM pg_am"])
    for number, (change, form, earlier) in enumerate(cases):
        request, outcomes = unplanned(number)[form], []
        for client in (direct, proxied):
            db.execute(RESET)
            client.query(f"BEGIN ISOLATION LEVEL {level}; {earlier}")
            if client is proxied:
                operate("pause")
                client.send(request)
                client.read_until("N")
                db.execute(change)
                operate("resume")
            else:
                db.execute(change)
                client.send(request)
            outcomes.append((client.read_until() + client.query("COMMIT"), committed(db)))
        assert outcomes[1] == outcomes[0], (change, request, earlier)


@pytest.mark.parametrize("level", LEVELS)
def test_running_into_a_changes_lock_ends_as_it_does_directly(db, proxy, table, level):
    p = proxy(WAITING)
    blocked = "SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND pid = %s"
    blocked += " AND now() - query_start > '150 ms'"  # longer than a question of the proxy's waits
    changer = db.connect("postgres")
    for change, request in zip(CHANGES, [unplanned(0)[at] for at in (0, 2, 1)], strict=True):
        outcomes = []
        for client in (db.wire(), p.wire()):
            db.execute(RESET)
            client.query(f"BEGIN ISOLATION LEVEL {level}")
            with changer.transaction():
                changer.execute(change, prepare=False)
                client.send(request)
                wait_until(lambda client=client: db.rows(blocked, [client.pid]))
            outcomes.append((client.read_until() + client.query("COMMIT"), committed(db)))
        assert outcomes[1] == outcomes[0], change


BATCHES = [
    wire.query("INSERT INTO t VALUES (1)"),
    wire.query("BEGIN"),
    wire.extended("INSERT INTO t SELECT 2") + wire.SYNC,
    wire.query("END"),
    wire.query("COPY t FROM STDIN") + wire.copy_data("3\n") + wire.COPY_DONE,
    wire.extended("UPDATE t SET n=-n") + wire.SYNC,
]


@pytest.mark.parametrize("listens", [True, False], ids=["shuts its sending side", "closes"])
def test_a_disconnect_at_any_byte_commits_what_it_would_directly(new_db, proxy, listens):
    db = new_db(hba=["host all alice 127.0.0.1/32 trust"])
    db.execute("CREATE TABLE t (n int)")
    p = proxy(POLICY, db=db)

    def outcome(endpoint, whole, part):
        db.execute("DELETE FROM t")
        client, replies = endpoint.wire(), []
        if listens:
            client.send(*whole, part)
            client.socket.shutdown(socket.SHUT_WR)
            replies = [each for each in client.read_to_end() if each.tag in "CZ"]
        else:  # with replies still to come, what the server itself gets to run is a race
            replies = [client.exchange(batch) for batch in whole]
            client.send(part)
        client.close()
        present = "SELECT 1 FROM pg_stat_activity WHERE pid = %s"
        wait_until(lambda: not db.rows(present, [client.pid]))
        return committed(db), replies

    for count, batch in enumerate(BATCHES):
        for cut in range(1, len(batch) + 1):
            if batch.startswith(wire.query("COPY t FROM STDIN")) and not listens and cut > 22:
                continue  # its first reply races with the rest
            sent = BATCHES[:count], batch[:cut]
            direct, proxied = outcome(db, *sent), outcome(p, *sent)
            assert proxied[0] == direct[0], (count, cut)
            # The proxy's Flush may bring the reply to an Execute that had no Sync.
            assert proxied[1][: len(direct[1])] == direct[1], (count, cut)
