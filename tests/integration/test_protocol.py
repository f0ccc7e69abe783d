"""The corners of the protocol where proxies lose step. A direct connection says what is right."""

import itertools
import subprocess

import psutil
import psycopg
import pytest

from pgwlm.cli.sandbox.host import clean_environment
from tests.harness import CONTROL_ROLE, background, wait_until, wire
from tests.harness.policy import rule
from tests.harness.programs import run
from tests.harness.wire import COPY_DONE, FLUSH, SYNC, extended, query
from tests.integration.contention import ONE_SLOT, contended, full, waits

WITH_ETL = ONE_SLOT + '[[queue]]\nname = "etl"\nquery_group = "etl"\nsettings = { jit = "off" }\n'
INSERT = "INSERT INTO t VALUES (1)"
COPY_IN = "COPY t FROM STDIN"
ROW = wire.copy_data("1\n")
LABEL = "SET query_group = 'etl'"


# Each is a list of steps: what the client sends, and the tags of all that it then waits for.
CONVERSATIONS = {
    "a description comes without a Sync": [
        (wire.parse("SELECT $1::int FROM t") + wire.describe("S") + FLUSH, "1tT"),
        (wire.bind([1]) + wire.execute() + FLUSH, "2C"),
        (SYNC, "Z"),
    ],
    "pipelined batches keep their order": [
        (
            query("SELECT 'first' FROM pg_sleep(0)")
            + b"".join(extended(f"SELECT {n}, pg_sleep({n % 2 / 20})") + SYNC for n in range(3)),
            "TDCZ" + "12DCZ" * 3,
        )
    ],
    "an error rolls back the batch's earlier write": [
        (extended(INSERT) + extended("SELECT 1 / 0") + extended(INSERT) + SYNC, "12C1EZ")
    ],
    "also when the client has seen that write's answer": [
        (extended(INSERT) + FLUSH, "12C"),
        (extended("SELECT 1 / 0") + FLUSH, "1E"),
        (query(INSERT) + SYNC, "Z"),
    ],
    "a portal is read with Flush alone": [
        (wire.parse("SELECT generate_series(1, 5000) LIMIT 5") + wire.bind() + FLUSH, "12"),
        (wire.execute("", 2) + FLUSH, "DDs"),
        (wire.execute("", 2) + FLUSH, "DDs"),
        (wire.execute("", 2) + SYNC, "DCZ"),
    ],
    "the unnamed statement outlives its batch": [
        (wire.parse(INSERT) + SYNC, "1Z"),
        (wire.bind() + wire.execute() + SYNC, "2CZ"),
        (wire.bind() + wire.execute() + SYNC, "2CZ"),
    ],
    "COPY ignores the Sync before its data": [
        (extended(COPY_IN) + SYNC, "12G"),
        (ROW + FLUSH + SYNC + ROW + COPY_DONE + SYNC, "CZ"),
    ],
    "COPY is sent whole, without waiting": [
        (extended(COPY_IN) + SYNC + ROW + COPY_DONE + SYNC + query(INSERT), "12GCZCZ")
    ],
    "so is a COPY that has to wait for the replies before it": [
        ((extended(COPY_IN) + ROW + COPY_DONE) * 2 + SYNC, "12GC12GCZ")
    ],
    "COPY fails before it starts": [
        (extended("COPY missing FROM STDIN") + SYNC + ROW + COPY_DONE + SYNC, "12EZZ")
    ],
    "COPY fails on a row": [
        (extended(COPY_IN) + SYNC, "12G"),
        (ROW + wire.copy_data("bad\n" * 2000) + FLUSH, "E"),
        (ROW + COPY_DONE + SYNC, "Z"),
    ],
    "the client fails its COPY": [
        (query(f"{INSERT}; {COPY_IN}"), "CG"),
        (ROW + wire.copy_fail("changed my mind"), "EZ"),
    ],
    "one string copies twice": [
        (query(f"{COPY_IN}; {COPY_IN}; COPY t TO STDOUT"), "G"),
        (ROW + COPY_DONE, "CG"),
        (ROW + COPY_DONE, "CHddcCZ"),
    ],
    "a function is called by its OID": [
        (wire.function_call(177, [2, 3]) + wire.function_call(154, [1, 0]), "VZEZ")
    ],
    "SQL past the limits of analysis runs": [
        (query(f"{INSERT} /* {'x' * (3 << 20)} */"), "CZ"),
        (extended("SELECT length($1) FROM t", ["x" * (3 << 20)]) + SYNC, "12DCZ"),
        (query(f"INSERT INTO t VALUES ({'(' * 400}1{')' * 400})"), "CZ"),
        (query(f"INSERT INTO t VALUES {', '.join(['(1)'] * 9000)}"), "CZ"),
    ],
}


def converse(db, client, steps):
    db.execute("DELETE FROM t")
    transcript = []
    # A client that sends much while it waits is probed with a ParameterStatus.
    answers = (each for each in iter(client.read, None) if each.tag != "S")
    for request, tags in steps:
        client.send(request)
        reply = wire.Reply(itertools.islice(answers, len(tags)))
        assert reply.tags == tags
        transcript += reply
    # Anything left over would come before this answer.
    return transcript, client.query("SELECT count(*) FROM t")


def test_conversations_read_as_they_do_direct(db, proxy, table, subtests):
    p = proxy(ONE_SLOT)
    with contended(db, p):
        for name, steps in CONVERSATIONS.items():
            with subtests.test(name):
                assert converse(db, p.wire(), steps) == converse(db, db.wire(), steps)
    p.wait_for_metric("pgwlm_queue_running", 0)  # with all those clients still connected


def test_describing_needs_no_slot_and_each_fetch_does(db, proxy):
    p = proxy(ONE_SLOT)
    reader, describer = p.wire(), p.wire()
    reader.send(wire.parse("SELECT generate_series(1, 5000)"), wire.bind())
    reader.send(wire.execute("", 2), FLUSH)
    assert reader.read_until("s").rows == [("1",), ("2",)]
    with full(db, p):
        describer.send(wire.parse("SELECT pg_sleep($1)"), wire.describe("S"), FLUSH)
        assert describer.read_until("T").tags == "1tT"
        reader.send(wire.execute("", 2), FLUSH)
        p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
        assert reader.is_silent()
    assert reader.read_until("s").rows == [("3",), ("4",)]


def test_a_refusal_keeps_every_kind_of_request_in_step(db, proxy, gate, table, subtests):
    p = proxy(ONE_SLOT.replace('"15s"', '"50ms"'))
    client = p.wire()
    client.exchange(wire.parse("SELECT 'kept'", "kept"), SYNC)
    held = gate.hold(p.connect())
    ping = query("SELECT 1")
    for name, request, tags in (
        ("a Query", query(INSERT), "EZ"),
        ("a function call", wire.function_call(177, [2, 3]), "EZ"),
        ("a pipeline", extended(INSERT) * 3 + SYNC + extended(INSERT) + SYNC, "EZEZ"),
        ("a Query behind it", extended(INSERT) + query(INSERT) + SYNC, "EZ"),
        ("a simple COPY", query(COPY_IN) + ROW + COPY_DONE, "EZ"),
        ("an extended COPY", extended(COPY_IN) + SYNC + ROW + COPY_DONE + SYNC, "EZZ"),
        ("a long statement", query(f"{INSERT} -- {'x' * (3 << 20)}"), "EZ"),
        ("a long parameter", extended(f"{INSERT} RETURNING $1", ["x" * (3 << 20)]) + SYNC, "EZ"),
    ):
        with subtests.test(name):
            client.send(request, ping)
            reply = wire.Reply()
            while not reply.rows:
                reply += client.read_until()
            said = reply.tags.replace("1", "").replace("S", "")  # a Parse needs no slot
            assert (said, reply.sqlstate, reply.status) == (tags + "TDCZ", "57014", "I")
    assert client.exchange(wire.bind([], "kept"), wire.execute(), SYNC).rows == [("kept",)]
    gate.open()
    held.result()
    assert table() == 0


def test_clients_that_leave_take_their_buffers_with_them(db, proxy):
    p = proxy(ONE_SLOT)
    process = psutil.Process(p.pid)
    sizes = []
    with full(db, p):
        for left in range(1, 29):
            client = p.wire()
            client.send(query(f"BEGIN; {INSERT} -- {'x' * 900_000}"))
            p.wait_for_metric("pgwlm_queue_waiting", 1, queue="q")
            client.close()
            wait_until(lambda left=left: waits(p) == left and not p.waiting("q"))
            sizes.append(process.memory_info().rss)
    assert sizes[-1] - sizes[3] < 12 << 20  # they sent 22 MB


def test_a_pipeline_without_end_costs_no_more_memory_as_it_goes(proxy):
    p = proxy(ONE_SLOT)
    process, client = psutil.Process(p.pid), p.wire()
    sizes = []
    for _ in range(40):
        client.send(extended(f"SELECT 1 -- {'x' * 900_000}"), FLUSH)
        assert client.read_until("C").tags == "12DC"
        sizes.append(process.memory_info().rss)
    assert sizes[-1] - sizes[3] < 12 << 20  # it sent 32 MB


def test_a_label_in_a_pipeline_is_an_ordinary_statement(db, proxy, table):
    p = proxy(WITH_ETL)
    raw = p.wire()
    reply = raw.exchange(extended(INSERT), extended(LABEL), extended("SELECT 1 / 0"), SYNC)
    assert (reply.tags, table()) == ("12C12C1EZ", 0)
    assert raw.query("SHOW query_group").rows == [("",)]
    assert raw.query(f"SELECT 1; {LABEL}; SHOW query_group").rows == [("1",), ("etl",)]

    for prepare in (False, True):
        client = p.connect()
        with client.pipeline():
            statements = ("SELECT 'slept' FROM pg_sleep(0.05)", LABEL, "SHOW query_group")
            slept, labelled, shown = [client.execute(sql, prepare=prepare) for sql in statements]
        assert (slept.fetchone(), labelled.statusmessage) == (("slept",), "SET")
        assert (shown.description[0].name, shown.fetchone()) == ("query_group", ("etl",))
        with full(db, p):
            assert (
                client.execute("SELECT current_setting('jit'), pg_sleep(0)").fetchone()[0] == "off"
            )


def test_nothing_in_a_transaction_is_ever_run_again(db, proxy, gate, table):
    hop = rule("slow", "hop", "query_execution_time > 20ms", extra='hop_to = "etl"')
    etl = '[[queue]]\nname = "etl"\nquery_group = "etl"\nquery_concurrency = 1\n'
    p = proxy(ONE_SLOT + hop + etl)
    client = p.connect()
    assert client.execute("SELECT pg_backend_pid()").fetchone() == (client.info.backend_pid,)
    gate.hold(p.connect(options="-c query_group=etl"))
    client.execute(f"BEGIN; {INSERT}")
    db.execute("CREATE TABLE locked ()")
    start = len(p.log())
    with db.connect() as locker, locker.transaction():
        locker.execute("LOCK locked")
        reading = background(client.execute, "SELECT * FROM locked")
        assert p.wait_for_log(r'action="hop\((\w+)\)".*FROM locked', start=start)[1] == "pending"
        db.execute("SELECT pg_terminate_backend(%s)", [client.info.backend_pid])
        with pytest.raises(psycopg.errors.AdminShutdown):
            reading.result()
    assert table() == 0


def test_the_session_user_picks_the_queue_and_set_role_does_not(db, proxy):
    db.role("bob", "analysts")
    marked = '[[queue]]\nname = "{0}"\nuser_group = "{0}"\nsettings = {{ work_mem = "{1}" }}\n'
    p = proxy(marked.format("analysts", "5MB") + marked.format("alice", "6MB"))
    admin = p.connect("postgres")

    def work_mem():
        return admin.execute("SELECT current_setting('work_mem'), pg_sleep(0)").fetchone()[0]

    for sql, expected in (
        ("SET ROLE alice", "4MB"),
        ("SET SESSION AUTHORIZATION alice", "6MB"),
        ("BEGIN; SET LOCAL SESSION AUTHORIZATION bob", "5MB"),
        ("ROLLBACK", "6MB"),
        ("RESET SESSION AUTHORIZATION", "4MB"),
    ):
        admin.execute(sql)
        assert work_mem() == expected, sql


# In Shift JIS the second byte of 表 is a backslash.
ENCODINGS = [("LATIN1", "latin-1", "café"), ("SJIS", "cp932", "表")]


def test_labels_and_errors_are_in_the_clients_encoding(db, proxy):
    queues = [
        f'[[queue]]\nname = "{word}"\nquery_group = "{word}"\nstatement_text = "from {word}"\n'
        + rule("café 表", "abort", "query_execution_time > 10ms")
        for _, _, word in ENCODINGS
    ]
    p = proxy("".join(queues))
    slow = "SELECT pg_sleep(5)"
    for name, codec, word in ENCODINGS:
        db.execute(f"CREATE TABLE {word} AS SELECT 1")
        at_login, later = p.wire(client_encoding=name), p.wire()
        later.query(f"SET client_encoding = '{name}'")
        for client in (at_login, later):
            for sql in (
                f"/* query_group='{word}' */ {slow}",
                f"{slow} /* query_group='{word}' */",
                f"SELECT E'{word}', pg_sleep(5) FROM {word}",
                f"SET query_group = E'{word}'; {slow}",
                f"SET query_group = '{word}'",
                slow,
            ):
                reply = client.query(sql.encode(codec))
                said = b"".join(each.body for each in reply if each.tag == "E")
                expected = f'"café 表" in queue "{word}"'.encode(codec, "replace")
                assert (expected in said) == ("SELECT" in sql), (name, sql)
            assert client.query("RESET query_group").error is None
            assert client.query("SELECT pg_sleep(0.05)").error is None
        assert f"FROM {word}" in p.settled_log()


def test_settings_that_the_clients_encoding_cannot_spell_do_no_harm(db, proxy, table):
    db.execute("CREATE ROLE 表 ROLE alice; ALTER ROLE alice SET role = 表")
    p = proxy(WITH_ETL)
    client = p.wire(client_encoding="LATIN1")
    with full(db, p):
        for sql in ("BEGIN", "SET LOCAL query_group = 'etl'", INSERT, "COMMIT"):
            assert client.query(sql).error is None, sql
        assert p.wire(client_encoding="LATIN1", query_group="etl").query(INSERT).error is None
    assert table() == 2


def test_replication_streams_past_an_abort_rule(new_db, proxy, cleanup, tmp_path):
    db = new_db({"wal_level": "logical"})
    db.execute("CREATE TABLE t (n int)")
    limits = ("query_execution_time > 100ms", "return_row_count > 1")
    p = proxy(ONE_SLOT + "".join(rule(f"r{n}", "abort", limits[n]) for n in (0, 1)), db=db)
    receive = [db.cluster.bin / "pg_recvlogical", "-d", p.url("postgres"), "-S", "changes"]
    run(*receive, "--create-slot", check=True)
    changes = tmp_path / "changes"
    command = [*receive, "--start", "--no-loop", "-f", changes]
    receiver = cleanup.enter_context(subprocess.Popen(command, env=clean_environment()))
    cleanup.callback(receiver.kill)
    wait_until(lambda: db.rows("SELECT 1 FROM pg_stat_replication WHERE state = 'streaming'"))

    # A statement that began later takes the only slot, and is aborted.
    assert p.wire().query("SELECT pg_sleep(60)").sqlstate == "57014"
    db.execute("INSERT INTO t SELECT generate_series(1, 50)")
    wait_until(lambda: changes.exists() and changes.read_text().count("INSERT") == 50)
    assert receiver.poll() is None
    assert p.metric("pgwlm_rule_actions_total", action="abort") == 1


def test_an_abort_spares_a_commit_that_waits_for_its_standby(new_db, proxy):
    db = new_db({"synchronous_standby_names": "absent", "synchronous_commit": "local"})
    db.execute("CREATE TABLE t (n int)")
    slow = rule("slow", "abort", "query_execution_time > 500ms")
    p = proxy("cancel_grace = '200ms'" + ONE_SLOT + slow, db=db)
    client = p.wire(synchronous_commit="on")
    assert client.query("SELECT pg_sleep(60)").sqlstate == "57014"

    client.send(query(INSERT))
    long_past_the_grace = (
        "SELECT 1 FROM pg_stat_activity"
        " WHERE wait_event = 'SyncRep' AND query_start < clock_timestamp() - interval '1.2 s'"
    )
    wait_until(lambda: db.rows(long_past_the_grace))
    assert client.is_silent(0)
    db.cluster.configure({"synchronous_standby_names": ""})
    assert client.read_until().tags == "CZ"  # a cancel would have drawn a warning
    assert db.value("SELECT count(*) FROM t") == 1
    p.wait_for_log("came too late")


@pytest.mark.parametrize("sql", [INSERT, f"BEGIN; {INSERT}; COMMIT; SELECT 1"])
def test_a_commit_that_its_standby_never_confirmed_is_not_reported_as_done(new_db, proxy, sql):
    db = new_db({"synchronous_standby_names": "absent", "synchronous_commit": "local"})
    db.execute(f"CREATE TABLE t (n int); REVOKE pg_monitor FROM {CONTROL_ROLE}")  # it can't see why
    p = proxy(ONE_SLOT + rule("slow", "abort", "query_execution_time > 200ms"), db=db)
    client = p.wire(synchronous_commit="on")
    client.send(query(sql))
    reply = client.read_until("E")
    assert (reply.sqlstate, reply.tags.count("C")) == ("57P01", 2 * ("BEGIN" in sql))
    assert "may not have been replicated" in reply.error["M"]
    assert p.wire().query("SELECT count(*) FROM t").rows == [("1",)]
