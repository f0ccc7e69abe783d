"""How long looking back takes on a long history, and how long it holds up clients.

    python -m bench.looking_back [--rows 1000000] [--days 6] [--rounds 5]

Statements are spread so thinly that the totals have about as many rows as the log, which is their
worst case. Delays are measured as in `console_delay`.
"""

import argparse
import statistics
import subprocess
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import psycopg

from bench.console_delay import probe_until, report
from bench.measuring import describe_setup, interleaved, progress, run_benchmark
from bench.system_tables import HISTORY
from pgwlm.cli.sandbox.cluster import SUPERUSER, Cluster, connection_url
from pgwlm.cli.sandbox.proxy import (
    CONTROL_DATABASE,
    CONTROL_ROLE,
    DIRECT_HTTP,
    PGWLM,
    ProxyProcess,
    install,
)
from pgwlm.control.store.schema import FIRST_TOTALS
from pgwlm.wlm.queues.histogram import BOUNDS

TOKEN = "bench"
CAUSE = """'[{"cause": "slot", "seconds": 2, "pid": 7, "user_name": "someone", "state": "running",
    "application_name": "a tool", "direct": false, "query": 1, "fingerprint": "5",
    "querytxt": "SELECT region, sum(amount) FROM sales WHERE day > $1"}]'::jsonb"""
CAUSES = f"""
UPDATE wlm.queue_totals SET delays = jsonb_build_array(
    delays -> 0 || jsonb_build_object('culprit', 'slot 0 someone a tool', 'causes', {CAUSE})
) WHERE held_up > 0;
INSERT INTO wlm.cause_log SELECT query, ended_at, {CAUSE} FROM wlm.query_log WHERE queue_time > 0;
"""


def make_requests(url, upstream, rounds):
    """Runs in a process of its own, so that it never holds the probe's interpreter."""

    def get(path):
        request = urllib.request.Request(url + path, headers={"Authorization": f"Bearer {TOKEN}"})
        with DIRECT_HTTP.open(request, timeout=60) as response:
            response.read()

    def run(*arguments):
        subprocess.run(
            [*PGWLM, *arguments, "--upstream", upstream], check=True, capture_output=True
        )

    def window(work):
        began = time.monotonic()
        work()
        return began, time.monotonic(), time.monotonic() - began

    week = "/api/report?last=604800"
    works = {
        "nothing for 1 s (noise)": lambda: time.sleep(1),
        "console, an hour": lambda: get("/api/report?last=3600"),
        "console, everything": lambda: get(week),
        "console, one fingerprint": lambda: get(f"{week}&fingerprint=7"),
        "console, one statement": lambda: get("/api/queries/500/story"),
        "console, simulation": lambda: get("/api/savings?last=604800"),
        "`pgwlm report`, everything": lambda: run("report", "--since", "7d"),
        "`pgwlm why`": lambda: run("why", "500"),
    }
    return interleaved(works, rounds, window)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--days", type=float, default=6)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()

    with ExitStack() as stack:
        requester = stack.enter_context(ProcessPoolExecutor(1))
        requester.submit(int).result()  # forks now, before there are sockets to inherit
        cluster = stack.enter_context(Cluster({"max_wal_size": "4GB"}))
        for role in (CONTROL_ROLE, "analyst", "watcher"):
            cluster.add_login(role)
        install(cluster)
        progress(f"writing {options.rows:,} statements")
        with psycopg.connect(cluster.url(SUPERUSER, CONTROL_DATABASE), autocommit=True) as admin:
            admin.execute("SET work_mem = '256MB'; SET jit = off")
            history = HISTORY.format(rows=options.rows).replace("6 days", f"{options.days} days")
            admin.execute(history)
            psycopg.RawCursor(admin).execute(FIRST_TOTALS, [BOUNDS, options.rows])
            for sql in (CAUSES, "VACUUM ANALYZE", "CHECKPOINT"):
                admin.execute(sql)

        progress("measuring")
        upstream = cluster.url(CONTROL_ROLE, CONTROL_DATABASE)
        proxy = stack.enter_context(ProxyProcess(upstream, "", env={"PGWLM_HTTP_TOKEN": TOKEN}))
        url = connection_url(proxy.port, "analyst", "postgres", cluster.password)
        probe = stack.enter_context(psycopg.connect(url, autocommit=True))
        requests = requester.submit(make_requests, proxy.http_url, upstream, options.rounds)
        starts, latencies = probe_until(requests.done, probe)
        usual = 1000 * statistics.median(latencies)
        print(
            f"{options.rows:,} statements; median query {usual:.2f} ms; {describe_setup(cluster)}\n"
        )
        print(report(requests.result(), starts, latencies))


if __name__ == "__main__":
    run_benchmark(main)
