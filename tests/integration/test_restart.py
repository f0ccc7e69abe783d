"""SIGUSR2: a new process takes over, and the old one serves its clients to the end."""

import json
import os
import re
import shutil
import signal
import socket
import sys
from contextlib import suppress

import psutil
import pytest

from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.proxy import ProxyProcess
from pgwlm.sql.statement import SIGNALLED_PIDS
from tests.harness import CONTROL_ROLE, PASSWORD, Proxy, background, wait_until, wire
from tests.harness.programs import REPOSITORY, run
from tests.integration.incidents import TOKEN, WITH_TOKEN, state
from tests.integration.test_failover import port_reached, refuse_control_role, upstream

SLOTS = '[[queue]]\nname = "main"\nquery_concurrency = %d\n'


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Restarting(Proxy):
    """Its signals go to the newest process, and its log is that of all of them."""

    def __init__(self, *arguments, **options):
        self.pids = []
        super().__init__(*arguments, **options)
        self.pids.append(self.pid)
        self._group = host.Janitor(["kill", "-9", f"-{self.pid}"])

    def signal(self, number):
        os.kill(self.pids[-1], number)

    def wait_for_log(self, pattern, timeout=30.0, start=0):
        if not self.pids:
            return ProxyProcess.wait_for_log(self, pattern, timeout, start)
        return wait_until(lambda: re.search(pattern, self.log()[start:]), pattern, timeout)

    def restart(self):
        """True if a new process has taken over."""
        start = len(self.log())
        self.signal(signal.SIGUSR2)
        outcome = self.wait_for_log(r"restart failed|process (\d+) has taken over", start=start)
        if outcome[1]:
            self.pids.append(int(outcome[1]))
            self.wait_for_log("listening on", start=start)
        return bool(outcome[1])

    def wait_for_exit(self, *pids):
        wait_until(lambda: not any(map(is_running, pids)), "processes to end")

    def finish(self):
        try:
            self.disconnect_all()
            if is_running(self.pids[-1]):
                self.signal(signal.SIGTERM)
            self.wait_for_exit(*self.pids)
            assert not re.search("unhandled exception|Traceback", self.log())
        finally:
            print(self.log()[-20_000:])
            self._group.run()
            self.close()


@pytest.fixture
def restarting(db, cleanup):
    def start(policy, *flags, **options):
        p = Restarting(db.cluster, db.url(CONTROL_ROLE), policy, flags, **options)
        cleanup.callback(p.finish)
        p.wait_ready()
        return p

    return start


def running(p, gate, count):
    client = p.wire()
    client.send(wire.query(gate.sql))
    gate.wait(count)
    return client


@pytest.mark.parametrize("flags", [(), ("--fleet", "prod")], ids=["alone", "in a fleet"])
def test_slots_and_cancels_span_three_processes(db, restarting, gate, flags):
    if flags:
        db.install()
    p = restarting(SLOTS % 2, *flags)
    first = running(p, gate, 1)
    assert p.restart()
    second = running(p, gate, 2)
    assert p.restart()
    third = p.wire()
    third.send(wire.query(gate.sql))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="main")
    assert (p.running("main"), len(gate.held())) == (0, 2)

    first.cancel()
    assert first.read_until().sqlstate == "57014"
    wait_until(lambda: third.pid in gate.held(), "the freed slot to move")
    first.send(wire.query(gate.sql))
    assert p.reload(SLOTS % 3)
    gate.wait(3)  # so the old processes have reloaded too

    gate.open()
    assert [each.read_until().error for each in (first, second, third)] == [None] * 3
    first.close()
    second.close()
    p.wait_for_exit(*p.pids[:2])
    assert p.process.wait() == 0
    p.wait_for_metric("pgwlm_fleet_proxies", 1 if flags else 0)
    assert third.query("SELECT count(*) FROM generate_series(1, 3)").rows == [("3",)]


def test_an_old_process_is_named_when_its_clients_are_in_the_way(restarting, gate):
    def says(words):
        return any(words in each["text"] for each in state(p)["findings"])

    p = restarting(f'http_token = "{TOKEN}"\n' + SLOTS % 2)
    holder = p.connect()
    holder.execute("SELECT pg_advisory_lock(77)")
    running(p, gate, 1)
    assert p.restart()
    blocked = background(p.connect().execute, "SELECT pg_advisory_xact_lock(77)")
    wait_until(lambda: says(f"pid {holder.info.backend_pid}, idle) holds a lock"))
    holder.close()
    blocked.result(20)

    running(p, gate, 2)
    waiter = p.wire()
    waiter.send(wire.query(gate.sql))
    wait_until(lambda: says("clients of another pgwlm process (1)."))
    wait_until(lambda: state(p)["waiting"][0]["queue_time"] > 1)
    path = f"/api/queries/{state(p)['waiting'][0]['id']}/story"
    waiter.cancel()
    wait_until(lambda: p.get(path, WITH_TOKEN)[0] == 200)
    story = " ".join(json.loads(p.get(path, WITH_TOKEN)[1])["story"])
    assert re.search(r"held by .*clients of another pgwlm process \d+%", story)
    gate.open()


def test_no_login_and_no_write_is_lost(restarting, table):
    p = restarting(SLOTS % 2)
    done = False

    def write():
        count = 0
        while not done:
            with p.connect() as connection:
                count += connection.execute("INSERT INTO t VALUES (1)").rowcount
            assert p.get("/readyz")[0] == 200
        return count

    writers = [background(write) for _ in range(3)]
    try:
        assert p.restart() and p.restart()
        p.wait_for_exit(*p.pids[:2])
    finally:
        done = True
    assert sum(writer.result(20) for writer in writers) == table() > 0


def test_at_the_deadline_sessions_end_only_between_transactions(restarting, gate, table):
    p = restarting("restart_timeout = 0\ndrain_timeout = 0\nmax_connections = 3\n" + SLOTS % 5)
    idle, writing, busy = p.wire(), p.wire(), running(p, gate, 1)
    writing.query("BEGIN; INSERT INTO t VALUES (1)")
    assert p.restart()
    assert idle.read_to_end().sqlstate == "57P01"

    def admitted():
        with suppress(ConnectionRefusedError):
            return p.wire()

    wait_until(admitted)
    with pytest.raises(ConnectionRefusedError, match="53300"):
        p.wire()

    assert writing.query("INSERT INTO t VALUES (2)").error is None
    assert writing.query("COMMIT").error is None
    gate.open()
    assert busy.read_until().error is None
    assert [each.read_to_end().sqlstate for each in (writing, busy)] == ["57P01"] * 2
    assert table() == 2
    p.wait_for_exit(p.pid)


def test_a_failed_restart_changes_nothing_and_a_link_leads_to_the_new_release(
    restarting, tmp_path, cleanup
):
    def release(name, first_line):
        path = tmp_path / name
        path.write_text(
            f"#!{sys.executable}\n{first_line}\nfrom pgwlm.cli.main import main\nmain()"
        )
        path.chmod(0o755)
        (tmp_path / "pgwlm").unlink(missing_ok=True)
        (tmp_path / "pgwlm").symlink_to(path)

    manager = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    manager.bind(str(tmp_path / "notify"))
    manager.settimeout(20)
    release("first", "")
    env = {"NOTIFY_SOCKET": manager.getsockname()}
    p = restarting(SLOTS % 1, program=[tmp_path / "pgwlm"], env=env)
    assert manager.recv(100) == b"READY=1"
    client = p.wire()

    for policy in ("", "nonsense = 1"):
        p.config_path.write_text(policy)
        assert not p.restart()
    p.config_path.write_text(SLOTS % 1)
    release("broken", "import sys; sys.exit(3)")
    assert not p.restart()
    assert p.wire().query("SELECT count(*) FROM generate_series(1, 3)").rows == [("3",)]
    assert p.get("/readyz")[0] == 200

    release("second", "print('the second release', flush=True)")
    assert p.restart()
    assert "the second release" in p.log()
    assert manager.recv(100) == f"MAINPID={p.pids[1]}".encode()
    assert len(set(re.findall(r"#token=(\S+)", p.log()))) == 1
    assert client.query("SELECT 1").rows == [("1",)]


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_old_processes_finish_their_work_and_go_with_the_new_one(restarting, gate, ending):
    p = restarting(SLOTS % 5)
    idle, cancelled, busy = p.wire(), running(p, gate, 1), running(p, gate, 2)
    assert p.restart()
    p.signal(ending)
    assert idle.read_to_end().sqlstate == "57P01"
    if ending == signal.SIGTERM:
        cancelled.cancel()
        assert cancelled.read_until().sqlstate == "57014"
    gate.open()
    assert busy.read_until().error is None
    p.wait_for_exit(*p.pids)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit_and_its_drop_in(tmp_path):
    unit, config = tmp_path / "pgwlm.service", REPOSITORY / "config"
    text = (config / unit.name).read_text()
    unit.write_text(text.replace("/opt/pgwlm/bin/pgwlm", sys.executable))
    (tmp_path / "pgwlm.service.d").mkdir()
    for _ in ("alone", "with the drop-in"):
        assert "pgwlm" not in run("systemd-analyze", "verify", unit, check=True).stderr
        shutil.copy(config / "pgwlm-cpu-priority.conf", tmp_path / "pgwlm.service.d")


def test_a_users_cap_and_a_queues_other_limits_span_both_processes(restarting, gate):
    p = restarting(SLOTS % 5 + "user_concurrency = 1\nmax_waiting = 2\nmax_connections = 4\n")
    first, second = running(p, gate, 1), p.wire()
    second.send(wire.query(gate.sql))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="main")
    assert p.restart()
    third, fourth = p.wire(), p.wire()
    with pytest.raises(ConnectionRefusedError, match="too many connections for queue"):
        p.wire()
    third.send(wire.query(gate.sql))
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="main")
    assert "is full" in fourth.query(gate.sql).error["M"]
    assert gate.held() == [first.pid]

    for ending, next_in_line in ((first, second), (second, third)):
        ending.cancel()
        assert ending.read_until().sqlstate == "57014"
        wait_until(lambda client=next_in_line: gate.held() == [client.pid], "the next in line")
    gate.open()
    assert third.read_until().error is None


def test_writers_that_fill_the_old_process_do_not_shut_logins_out(new_db, restarting):
    db = new_db({"max_connections": 20})
    db.execute("CREATE TABLE t (n int); GRANT ALL ON t TO PUBLIC")
    p, writers = restarting("login_timeout = 2", *upstream(db.port)), []
    for _ in range(10):
        writers.append(p.wire())
        assert writers[-1].query("INSERT INTO t VALUES (1)").error is None
    assert p.restart()
    assert p.wire().query("SELECT count(*) FROM t").rows == [("10",)]


def test_a_restart_does_not_go_back_to_a_replaced_primary(new_db, new_replica, restarting):
    db = new_db()
    standby = new_replica(db)
    db.cluster.stop()
    standby.sql("SELECT pg_promote()")
    p = restarting("", *upstream(db.port, standby.port))
    standby.stop()
    db.cluster.start()
    p.wait_for_log("no control connection")
    assert p.restart()
    assert port_reached(p) is None
    standby.start()
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the primary again")


@pytest.mark.parametrize("case", ["address", "address in a fleet", "address, refused", "list"])
def test_an_old_process_learns_of_a_new_server_from_the_new_one(
    new_db, new_replica, restarting, tcp_relay, case
):
    db = new_db()
    db.install()
    standby, address, gate = new_replica(db), tcp_relay(db.port), db.gate()
    if case in ("address, refused", "list"):
        refuse_control_role(standby)
    ports = (address.port, standby.port) if case == "list" else (address.port,)
    fleet = ("--fleet", "prod") if "fleet" in case else ()
    p = restarting(SLOTS % 1, *upstream(*ports, options="connect_timeout=1"), *fleet)
    old = running(p, gate, 1)
    assert p.restart()
    standby.sql("SELECT pg_promote()")
    if case == "list":
        address.stall()
    else:
        address.target_port = standby.port
    wait_until(lambda: port_reached(p) == standby.port, "logins to reach the new primary")
    assert p.wire().query("CREATE TABLE t ()").error is None
    address.resume()
    if fleet:  # its cancel requests go by way of the server
        own = f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{CONTROL_ROLE}'"
        wait_until(lambda: db.value(own) == 0, "both processes to leave the former server")
    gate.open()
    assert case == "list" or old.read_until().error is None


def test_stored_service_classes_are_announced_without_a_warning(new_db, proxy):
    db = new_db()
    db.install()
    p = proxy(SLOTS % 1, db=db)
    with p.connect(user="postgres", autocommit=True) as admin:
        admin.execute("CREATE SERVICE CLASS Low")
        admin.execute(f"ALTER GROUP {CONTROL_ROLE} SET SERVICE CLASS = low")
    log = proxy(SLOTS % 1, db=db).log()
    assert 'has service class "' in log and "has no effect" not in log


def test_a_process_that_would_not_be_ready_does_not_take_over(new_db, new_replica, restarting):
    def name_in_file(port):
        p.config_path.write_text(f'upstream = "{upstream(port)[1]}"\n')

    def set_password(password):
        db.execute(f"ALTER ROLE {CONTROL_ROLE} PASSWORD '{password}'")

    db = new_db()
    standby = new_replica(db)
    p = restarting(f'upstream = "{upstream(db.port)[1]}"\n', env={"PGWLM_UPSTREAM": ""})
    name_in_file(standby.port)
    assert not p.restart()
    assert "would not be: PostgreSQL is a standby" in p.log()

    name_in_file(db.port)
    set_password("another")
    assert not p.restart()
    db.execute(
        f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = '{CONTROL_ROLE}'"
    )
    p.wait_for_metric("pgwlm_control_connection_up", 0)
    p.wait_ready()
    assert not p.restart()
    assert "would not be: PostgreSQL refuses the control connection" in p.log()
    assert p.get("/readyz")[0] == 200

    set_password(PASSWORD)
    assert p.restart()
    assert p.get("/readyz")[0] == 200


@pytest.mark.parametrize("flags", [(), ("--fleet", "prod")], ids=["alone", "in a fleet"])
def test_a_cancel_in_sql_reaches_a_statement_that_waits_in_another_process(
    db, restarting, gate, flags
):
    def wait_in_line(client):
        client.send(wire.query(gate.sql))
        client.read_until("N")

    if flags:
        db.install()
    db.role("stranger")
    p = restarting('wait_notice_after = "300ms"\n' + SLOTS % 1, *flags)
    holder, old = running(p, gate, 1), p.wire()
    assert p.restart()
    admin, new = p.wire("postgres"), p.wire()
    for caller, target, call, said in [
        (admin, old, "SELECT pg_cancel_backend({})", "due to user request"),
        (admin, old, "CANCEL {} 'Später, bitte'", "Später, bitte"),
        (old, new, "CANCEL {}", "cancelled on user's request"),
    ]:
        wait_in_line(target)
        assert caller.query(call.format(target.pid)).error is None
        assert said in target.read_until().error["M"]

    # A note can be forged, and a cancel that has worked must not come again.
    wait_in_line(old)
    forged = (
        f"SELECT pg_cancel_backend(0), set_config('{SIGNALLED_PIDS}', ' 0.1c:{old.pid}', false)"
    )
    assert p.wire("stranger").query(forged).error is None
    holder.send(wire.query(gate.sql))
    admin.query(f"SELECT pg_cancel_backend({holder.pid})")
    assert holder.read_until().sqlstate == "57014"
    holder.read_until("N")
    gate.open()
    assert [each.read_until().error for each in (old, holder)] == [None, None]


def test_a_reload_that_reaches_the_old_process_during_a_restart_is_passed_on(restarting):
    p = restarting(SLOTS % 1)
    start = len(p.log())
    restarted = background(p.restart)
    client = p.connect()
    p.wait_for_log("control connection is up", start=start)  # the new process has read the file
    p.config_path.write_text((SLOTS % 1).replace("main", "edited"))
    os.kill(p.pids[0], signal.SIGHUP)
    assert restarted.result()
    p.wait_for_log("queues: edited", start=start)
    client.execute("SELECT 1")
