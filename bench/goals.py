"""The goals of bench.overhead that are not throughput. Each check yields rows of its table."""

import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple

import psutil
import psycopg

from bench import system_tables
from bench.measuring import interleaved
from bench.stage import GROUP, MOST_CONNECTIONS, USER, bystanders, policy, rule
from bench.workloads import list_of, pgbench
from pgwlm.cli.sandbox.host import SandboxError, clean_environment
from pgwlm.cli.sandbox.proxy import DIRECT_HTTP, PGWLM, install

FLAT = 1.25  # the most that a cost may seem to grow by chance
LINEAR = 10 * FLAT
RULE_SECONDS = 0.05
BUSY = pgbench(16, "simple")


class Figure(NamedTuple):
    what: str
    value: float
    most: float
    unit: str
    basis: str = ""  # what a ratio is made of


def growth(what, small, large, most, unit="µs"):
    """From two lists of seconds, one of each from every round."""
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    ratio = median(after / before for before, after in zip(small, large, strict=True))
    basis = f"{scale * median(large):,.1f} against {scale * median(small):,.1f} {unit}"
    return Figure(what, ratio, most, "times", basis)


def seconds_for(action, *arguments):
    began = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - began


def _half_of_peak(stage, target):
    return round(stage.turn(BUSY, target).per_second / 2)


def latency(stage):
    """Counted from when a query was due, so that a stall is charged for all that it holds up.

    The first second is left out: pgwlm's backends are new then, and PgBouncer's are not.
    """

    def p99(target):
        with tempfile.TemporaryDirectory() as folder:
            logging = ("--log", f"--log-prefix={folder}/log")
            pgbench(16, "simple", None, "-R", rate, *logging)(target, 1 + 3 * stage.seconds)
            logs = "".join(path.read_text() for path in Path(folder).iterdir())
        rows = [line.split() for line in logs.splitlines()]
        ends = [(int(row[4]) + int(row[5]) / 1e6, int(row[2]) / 1e6) for row in rows]
        warm = min(ends)[0] + 1
        return quantiles([took for end, took in ends if end > warm], n=100)[-1]

    with stage.pgbouncer() as theirs, stage.pgwlm() as (ours, _):
        BUSY(theirs, 0)
        rate = _half_of_peak(stage, ours)
        runs = interleaved({"PgBouncer": theirs, "pgwlm": ours}, stage.rounds, p99)
    yield growth(f"p99 at {rate:,} queries/s, over PgBouncer's", *runs.values(), 1.5, "ms")


def reaction(stage):
    """The row rule's figure includes the time to send the statement and make its rows."""
    queues = "".join(
        f'[[queue]]\nname = "{name}"\napplication_name = "{name}"\n{rule(name, predicate)}'
        for name, predicate in [
            ("time", f"query_execution_time > {RULE_SECONDS}"),
            ("row", "return_row_count > 100"),
        ]
    )
    sql = "SELECT repeat('x', 100), pg_sleep(n / 300 * 5) FROM generate_series(1, 300) n"

    def abort(client):
        try:
            client.execute(sql, prepare=False)
        except psycopg.errors.QueryCanceled:
            return
        raise SandboxError("a rule did not act")

    with stage.pgwlm(policy(before=queues)) as (target, _), ThreadPoolExecutor() as pool:
        load = pgbench(16, "simple", None, "-R", _half_of_peak(stage, target))
        for name, allowed in ("time", RULE_SECONDS), ("row", 0):
            with target.connect(application_name=name) as client:
                loading = pool.submit(load, target, stage.rounds * stage.seconds)
                time.sleep(0.5)  # its clients are logging in
                delays = []
                while not delays or not loading.done():
                    delays.append(1000 * (seconds_for(abort, client) - allowed))
                    time.sleep(0.05)
                loading.result()
            basis = f"worst of {len(delays)}; median {median(delays):.1f} ms"
            yield Figure(f"a {name} rule's delay at half of peak", max(delays), 50, "ms", basis)


@contextmanager
def _memory_of_idle_clients(target, count):
    """In kB for each. They stay connected meanwhile."""
    BUSY(target, 0)
    process = psutil.Process(target.pid)
    before = process.memory_info().rss
    with bystanders(target, count) as clients:
        for client in clients:
            client.execute("SELECT repeat('x', 100) FROM generate_series(1, 1000)")
        yield (process.memory_info().rss - before) / count / 1024


def _crowd(stage, tls):
    what = f"{MOST_CONNECTIONS:,} idle{' TLS' if tls else ''} connections"
    with (
        stage.pgwlm(tls=tls) as (alone, _),
        stage.pgwlm(tls=tls) as (crowded, _),
        _memory_of_idle_clients(crowded, MOST_CONNECTIONS) as each,
    ):
        yield Figure(f"{what}: memory each", each, 50, "kB")
        runs = stage.turns(BUSY, {"alone": alone, "crowded": crowded})
    times = ([1 / run.per_second for run in each] for each in runs.values())
    yield growth(f"{what}: others' time per query", *times, 1.05)


def pooled_clients(stage, count=5000, size=50):
    pooled = policy(before=f'pool_mode = "transaction"\npool_size = {size}')
    with stage.pgwlm(pooled) as (ours, proxy), _memory_of_idle_clients(ours, count) as each:
        basis = f"on {proxy.metric('pgwlm_backends'):g} backends"
        yield Figure(f"{count:,} pooled clients: memory each", each, 20, "kB", basis)


def connections(stage):
    return _crowd(stage, tls=False)


def tls_connections(stage):
    return _crowd(stage, tls=True)


def _cpu_per_query(stage, what, small, large):
    runs = stage.turns(BUSY, {"small": small, "large": large})
    costs = ([run.cpu_per_unit for run in each] for each in runs.values())
    return growth(f"{what}: CPU per query", *costs, FLAT)


def _times(stage, what, action, small, large):
    subjects = {"small": small, "large": large}
    runs = interleaved(subjects, 3 * stage.rounds, lambda each: seconds_for(action, each))
    return growth(what, *runs.values(), LINEAR, "ms")


def _scrape(proxy):
    with DIRECT_HTTP.open(f"{proxy.http_url}/metrics", timeout=20) as response:
        response.read()


def sql_size(stage):
    """With a new name in each, since only the smallest could otherwise come from the cache."""
    with stage.pgwlm() as (target, _):
        loads = {size: list_of(size * 1000, "found_:n") for size in (10, 100, 1000)}
        runs = interleaved(loads, stage.rounds, lambda load: stage.turn(load, target).cpu_per_unit)
    for size in (10, 100):
        what = f"{10 * size:,} kB of SQL, over {size} kB: CPU"
        yield growth(what, runs[size], runs[10 * size], LINEAR)


def _with_queues(count):
    queue = '[[queue]]\nname = "q{0}"\nuser_group = "team{0}"\nquery_group = "label{0}"\n'
    return policy(before="".join(queue.format(n) for n in range(count - 3)))


def queues(stage):
    with (
        stage.pgwlm(_with_queues(10)) as (small, small_proxy),
        stage.pgwlm(_with_queues(100)) as (large, large_proxy),
    ):
        yield _cpu_per_query(stage, "100 queues, over 10", small, large)
        yield _times(stage, "100 queues, over 10: /metrics", _scrape, small_proxy, large_proxy)


def rules(stage):
    def with_rules(count):
        metrics = ("query_execution_time", "return_row_count", "query_cpu_time")
        made = (rule(f"r{n}", f"{metrics[n % 3]} > {1000 + n}") for n in range(count - 1))
        return policy(rules="".join(made))

    with stage.pgwlm(with_rules(10)) as (small, _), stage.pgwlm(with_rules(100)) as (large, _):
        yield _cpu_per_query(stage, "100 rules, over 10", small, large)


def roles(stage):
    cluster, logins = stage.cluster, {"in_100": 100, "in_1000": 1000}
    cluster.sql("".join(f"CREATE ROLE role{n};" for n in range(1000)))
    for login, count in logins.items():
        cluster.add_login(login)
        held = ", ".join(f"role{n}" for n in range(count))
        cluster.sql(f"GRANT {USER}, {GROUP}, {held} TO {login}")
    with stage.pgwlm() as (target, _):
        targets = (target._replace(user=login) for login in logins)
        yield _cpu_per_query(stage, "a member of 1,000 roles, over 100", *targets)
    cluster.sql("".join(f"DROP ROLE role{n};" for n in range(1000)))


def waiters(stage):
    with ExitStack() as stack:
        targets, proxies = [], []
        for count in (100, 1000):
            target, proxy = stack.enter_context(stage.pgwlm())
            for client in stack.enter_context(bystanders(target, count + 2)):
                client.pgconn.send_query(b"SELECT pg_sleep(3600)")
            if proxy.metric("pgwlm_queue_waiting") < 0.9 * count:
                raise SandboxError(f"the statements did not queue:\n{proxy.log()}")
            targets.append(target)
            proxies.append(proxy)
        yield _cpu_per_query(stage, "1,000 waiters, over 100", *targets)
        yield _times(stage, "1,000 waiters, over 100: /metrics", _scrape, *proxies)


def history(stage):
    cluster = stage.cluster
    for role in system_tables.READERS.values():
        cluster.add_login(role)
    cluster.sql("GRANT pg_monitor TO watcher")
    with ExitStack() as stack:
        readers = []
        for rows in (10_000, 100_000):
            database = f"history_{rows}"
            install(cluster, database)
            cluster.sql(system_tables.HISTORY.format(rows=rows) + "VACUUM ANALYZE", database)
            target, _ = stack.enter_context(stage.pgwlm(control_database=database))
            watcher = target._replace(user="watcher", database=database)
            readers.append(stack.enter_context(watcher.connect()))
        for name in ("queue wait by hour", "who is queued now"):
            sql = system_tables.QUERIES[name]
            yield _times(
                stage,
                f"100,000 rows of history, over 10,000: {name}",
                lambda reader, sql=sql: reader.execute(sql, prepare=False),
                *readers,
            )


def start_up(stage):
    def run(arguments):
        command = [*PGWLM, *arguments]
        subprocess.run(command, capture_output=True, check=True, env=clean_environment())

    commands = {"`pgwlm --help`": ["--help"]}
    for count in (10, 100):
        path = stage.cluster.directory / f"{count}.toml"
        path.write_text(_with_queues(count))
        commands[f"`pgwlm check`, {count} queues"] = ["check", path]
    runs = interleaved(commands, stage.rounds, lambda arguments: seconds_for(run, arguments))
    for name, times in runs.items():
        yield Figure(name, median(times), 0.4, "s")


CHECKS = {
    "latency": latency,
    "reaction": reaction,
    "connections": connections,
    "connections-tls": tls_connections,
    "connections-pooled": pooled_clients,
    "tenfold-sql": sql_size,
    "tenfold-queues": queues,
    "tenfold-rules": rules,
    "tenfold-roles": roles,
    "tenfold-waiters": waiters,
    "tenfold-history": history,
    "start-up": start_up,
}
