"""The workloads of bench.overhead. To add one, add a row to WORKLOADS."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from bench.stage import POLICY, Target, policy, rule
from pgwlm.cli.sandbox.host import SandboxError


class Work(NamedTuple):
    units: int
    per_second: float


@dataclass(frozen=True)
class Workload:
    name: str
    load: Callable[[Target, int], Work]  # runs for about that many seconds; briefly for 0
    goal: float = 0.7  # pgwlm's throughput as a share of PgBouncer's
    unit: str = "query"  # a row must also take no more of the proxy's CPU
    setup: str = ""  # for psql, run first as the clients' role
    policy: str = POLICY
    tls: bool = False
    pgbouncer: dict[str, object] = field(default_factory=dict)


def pgbench(clients, protocol, script=None, *options, units=1, warm_up=0):
    """`pgbench -S`, or else a script's text, one run of which does `units` of work.

    The rate leaves out `warm_up` seconds, which come on top of the turn's.
    """

    def load(target, seconds):
        source = ("-f", "-") if script else ("-S",)
        length = ("-T", warm_up + seconds, "-P", 1) if seconds else ("-t", 2)
        shape = ("-c", clients, "-j", min(clients, 2), "-M", protocol, *length)
        report = target.run("pgbench", "-n", *source, *shape, *options, stdin=script or "")
        done = int(re.search(r"actually processed: (\d+)", report)[1])
        if seconds and not done:
            raise SandboxError("pgbench finished nothing in a turn. Raise --seconds.")
        rate = float(re.search(r"tps = ([\d.]+)", report)[1]) if done else 0.0
        if seconds and warm_up:
            each_second = re.findall(r"progress: ([\d.]+) s, ([\d.]+) tps", report)
            rate = fmean(float(tps) for end, tps in each_second if float(end) > warm_up + 0.5)
        return Work(units * done, units * rate)

    return load


def _crowd(clients, *arguments, **options):
    """With a warm-up, since pgwlm's clients begin each turn on new backends, which are cold."""
    load = pgbench(clients, *arguments, warm_up=1 if clients <= 16 else 2, **options)
    return lambda target, seconds: load(target, 2 * seconds)


def psql(command, units):
    """Repeats a psql command that moves `units` of something. The logins are not timed."""

    def load(target, seconds):
        end = time.monotonic() + seconds
        commands = f"{command}\n" * (3 if seconds else 1)
        script = f"\\cd {target.cluster.directory}\n\\timing on\n\\o /dev/null\n{commands}"
        timings = []
        while not timings or time.monotonic() < end:
            report = target.run("psql", "-Xq", "-v", "ON_ERROR_STOP=1", stdin=script)
            timings += [float(ms) / 1000 for ms in re.findall(r"Time: ([\d.]+) ms", report)]
        return Work(units * len(timings), units * len(timings) / sum(timings))

    return load


_ANY = "\\set n random(1, 100000)\n"
_LOOKUP = "SELECT abalance FROM pgbench_accounts WHERE aid = :n"
# Text that differs in more than its constants, so that no two statements are analysed alike.
_NEW_NAMES = f"{_ANY}SELECT abalance AS balance_:n FROM pgbench_accounts WHERE aid = :n;"
# As pgbench's own, without the one branch row that all its clients would wait for.
_READ_WRITE = f"""{_ANY}BEGIN;
UPDATE pgbench_accounts SET abalance = abalance + 1 WHERE aid = :n;
{_LOOKUP};
INSERT INTO pgbench_history (tid, bid, aid, delta, mtime) VALUES (1, 1, :n, 1, now());
END;"""
_TRACED = f"{_ANY}{_LOOKUP} /*controller='account',traceparent='00-:n-01'*/"


def _together(count, first, last):
    script = f"{_ANY}{first}\n" + f"{_LOOKUP};\n" * count + last
    return _crowd(16, "prepared", script, units=count)


def _transactions(count):
    return _together(count, "BEGIN;", "COMMIT;")


def _pipelines(count):
    return _together(count, "\\startpipeline", "\\endpipeline")


def list_of(size, name="found"):
    """A statement of `size` bytes, never the same, that is nearly all a list of numbers."""
    numbers = ", ".join(str(1_000_000 + n) for n in range(size // 9 - 6))
    return pgbench(1, "simple", f"{_ANY}SELECT :n IN (:n, {numbers}) AS {name};")


def _string_of(size):
    return pgbench(1, "simple", f"{_ANY}SELECT :n + octet_length('{'x' * (size - 50)}')")


# The rows of each table, and what a row holds beside its number.
_TABLES = {
    "narrow": (1_000_000, "n % 97"),
    "wide": (50_000, "repeat('x', 1000)"),
    "wider": (5_000, "repeat('x', 10000)"),
}


def _stream(name, table, load, **more):
    rows, value = _TABLES[table]
    setup = f"""
        SELECT to_regclass('{table}') IS NULL AS missing \\gset
        \\if :missing
            CREATE TABLE {table} AS SELECT n, {value} AS m FROM generate_series(1, {rows}) n;
            VACUUM ANALYZE {table};
            \\copy {table} TO {table}.tsv
        \\endif"""
    return Workload(name, load, goal=1.0, unit="row", setup=setup, **more)


def _result(name, table, share=1, **more):
    rows = _TABLES[table][0] // share
    load = pgbench(1, "simple", f"SELECT * FROM {table} LIMIT {rows}", units=rows)
    return _stream(name, table, load, **more)


def _copy_to(table):
    return _stream(f"copy-to-{table}", table, psql(f"COPY {table} TO STDOUT;", _TABLES[table][0]))


def _copy_from(table):
    """The server reads every row and keeps none, which leaves the proxy the most to do."""
    load = psql(f"\\copy {table} FROM {table}.tsv WHERE n < 0", _TABLES[table][0])
    return _stream(f"copy-from-{table}", table, load)


_NO_REUSE = {"server_lifetime": 0}  # a backend for each client, as with pgwlm
_FOUR_SLOTS = {
    "policy": policy("query_concurrency = 4"),
    "pgbouncer": {"pool_mode": "transaction", "default_pool_size": 4},
}


def _pooled(name, size, load, slots=200, **more):
    """Both in transaction mode, with pools of one size."""
    ours = f'pool_mode = "transaction"\npool_size = {size}'
    theirs = {"pool_mode": "transaction", "default_pool_size": size, "max_client_conn": 2000}
    queues = policy(f"query_concurrency = {slots}", before=ours)
    return Workload(f"pooled-{name}", load, policy=queues, pgbouncer=theirs | more)


def _thousand(protocol):
    """pgbench counts its logins as part of the run, and they take most of the warm-up."""
    load = pgbench(1000, protocol, warm_up=15)
    return lambda target, seconds: load(target, 2 * seconds) if seconds else None


_PLAN_RULE = policy(rules=rule("costly", "query_cost > 1000000"))
_SETTINGS = policy('query_concurrency = 200\nsettings = { jit = false, work_mem = "8MB" }')
_AUTOMATIC = policy('queue_type = "auto"')

WORKLOADS = [
    Workload("simple-1", pgbench(1, "simple"), goal=0.92),
    Workload("prepared-1", pgbench(1, "prepared"), goal=0.92),
    Workload("simple-16", _crowd(16, "simple"), goal=0.8),
    Workload("prepared-16", _crowd(16, "prepared"), goal=0.8),
    Workload("extended-16", _crowd(16, "extended")),
    Workload("extended-160", _crowd(160, "extended")),
    Workload("new-names-16", _crowd(16, "simple", _NEW_NAMES)),
    Workload("traced-16", _crowd(16, "simple", _TRACED)),
    Workload("transaction-of-3", _transactions(3)),
    Workload("transaction-of-30", _transactions(30)),
    Workload("pipeline-of-10", _pipelines(10)),
    Workload("pipeline-of-100", _pipelines(100)),
    _result("rows-narrow-100k", "narrow", share=10),
    _result("rows-narrow-1M", "narrow"),
    _result("rows-wide", "wide"),
    _result("rows-wider", "wider"),
    _copy_to("narrow"),
    _copy_to("wide"),
    _copy_from("narrow"),
    _copy_from("wide"),
    Workload("sql-1kB", list_of(1000)),
    Workload("sql-10kB", list_of(10_000)),
    Workload("sql-100kB", list_of(100_000)),
    Workload("sql-1MB", _string_of(1_000_000)),
    Workload("sql-10MB", _string_of(10_000_000)),
    Workload("tls-1", pgbench(1, "prepared"), tls=True),
    Workload("tls-16", _crowd(16, "prepared"), tls=True),
    _result("tls-rows-wide", "wide", tls=True),
    Workload("login-2", pgbench(2, "simple", None, "-C"), unit="login", pgbouncer=_NO_REUSE),
    Workload("login-20", pgbench(20, "simple", None, "-C"), unit="login", pgbouncer=_NO_REUSE),
    Workload("login-pooled", pgbench(2, "simple", None, "-C"), unit="login"),
    Workload("full-queue-16", _crowd(16, "simple"), **_FOUR_SLOTS),
    Workload("full-queue-160", _crowd(160, "simple"), **_FOUR_SLOTS),
    _pooled("simple-1000", 50, _thousand("simple")),
    _pooled("extended-1000", 50, _thousand("extended")),
    _pooled("prepared-1000", 50, _thousand("prepared"), max_prepared_statements=200),
    _pooled("read-write-160", 50, _crowd(160, "simple", _READ_WRITE)),
    _pooled("full-queue-160", 4, _crowd(160, "simple"), slots=4),
    Workload("plan-rule-16", _crowd(16, "simple"), policy=_PLAN_RULE),
    Workload("plan-rule-160", _crowd(160, "simple"), policy=_PLAN_RULE),
    Workload("settings-16", _crowd(16, "simple"), policy=_SETTINGS),
    Workload("settings-160", _crowd(160, "simple"), policy=_SETTINGS),
    Workload("settings-transaction", _transactions(3), policy=_SETTINGS),
    Workload("automatic-16", _crowd(16, "simple"), policy=_AUTOMATIC),
    Workload("automatic-160", _crowd(160, "simple"), policy=_AUTOMATIC),
]
