"""The system tables: how long a DBA's queries take on a long history, and what writing it costs."""

import argparse
import asyncio
import statistics
import sys
import time

import psycopg
import uvloop

from bench.measuring import (
    cpu_seconds,
    describe_setup,
    interleaved,
    markdown_table,
    progress,
    run_benchmark,
)
from pgwlm.cli.sandbox.cluster import Cluster
from pgwlm.cli.sandbox.proxy import CONTROL_DATABASE, CONTROL_ROLE, ProxyProcess, install
from pgwlm.control.store.store import Store
from pgwlm.policy.load import load
from pgwlm.sql.classify import classify
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import COMPLETED, Client, Owner, Query

GOAL_SECONDS = 2.0
READERS = {"ordinary user": "analyst", "pg_monitor": "watcher"}
RATE = 1000

# Six days of history. Half of it is the ordinary user's, a fifth waited and a fifth was sampled.
HISTORY = """
INSERT INTO wlm.query_log
SELECT n, at, at, at + (wait + run) * interval '1 us', wait, run, n % 5000, n % 5000 * 80, 0,
       n % 300, 1, 1, CASE n % 2 WHEN 0 THEN 'analyst' ELSE 'watcher' END::regrole::int,
       1000 + n % 200, 6 + n % 3, 1, 0, false, false, false, true, false, false,
       at + wait * interval '1 us', 'completed', 'select', 'queue ' || n % 3, 'Normal', NULL,
       CASE WHEN n % 5 = 1 THEN jsonb_build_object(
           'query_cpu_time', run / 1e6::float8, 'query_cpu_usage_percent', n % 100,
           'query_blocks_read', n % 700, 'query_temp_blocks_to_disk', n % 7, 'cpu_skew', 1,
           'io_skew', 1, 'query_memory_mb', n % 90, 'unsampled_time', 0.2) END,
       NULL, NULL, 'someone', 'postgres', '', 'a tool', '10.0.0.1', 'user group "bi"',
       '{{bi,someone}}', NULL, NULL,
       'SELECT region, sum(amount) FROM sales JOIN stores USING (store) WHERE day > ' || n
FROM generate_series(1::bigint, {rows}) n,
     LATERAL (SELECT wlm.sysdate() - interval '6 days' * (1 - n / {rows}::float8),
                     (n % 5 = 0)::int * (n * 7919 % 9000000), n * 104729 % 20000000
     ) t (at, wait, run);
INSERT INTO wlm.rule_log
SELECT query, ended_at, userid, service_class, false, queue_name, 'slow', 'log', '', '', '{{}}'
FROM wlm.query_log WHERE query % 101 = 0;
UPDATE wlm.query_ids SET unreserved = {rows} + 1;
"""

QUERIES = {
    "queue wait by hour": """
        SELECT trunc(queue_start_time) AS day, date_part(hour, queue_start_time) AS hour,
               service_class, count(*), avg(total_queue_time) / 1e6 AS wait, wait * count(*)
        FROM stl_wlm_query
        WHERE total_queue_time > 0 AND queue_start_time > dateadd(day, -7, getdate())
        GROUP BY 1, 2, 3 ORDER BY 1, 2, 3""",
    "run time by hour": """
        SELECT date_trunc('hour', exec_start_time), service_class, count(*),
               max(datediff(ms, exec_start_time, exec_end_time))
        FROM stl_wlm_query GROUP BY 1, 2 ORDER BY 1, 2""",
    "slot peaks, sampled each minute": """
        SELECT service_class, max(slots) FROM (
            SELECT service_class,
                   sum(sum(change)) OVER (PARTITION BY service_class ORDER BY minute) AS slots
            FROM (SELECT service_class, date_trunc('minute', exec_start_time) AS minute,
                         slot_count AS change
                  FROM stl_wlm_query
                  UNION ALL
                  SELECT service_class, date_trunc('minute', exec_end_time), -slot_count
                  FROM stl_wlm_query) changes
            GROUP BY service_class, minute
        ) levels GROUP BY 1""",
    "slot peaks, exact": """
        SELECT service_class, max(slots) FROM (
            SELECT service_class, sum(change) OVER (PARTITION BY service_class ORDER BY at) AS slots
            FROM (SELECT service_class, exec_start_time AS at, slot_count AS change
                  FROM stl_wlm_query
                  UNION ALL
                  SELECT service_class, exec_end_time, -slot_count FROM stl_wlm_query) changes
        ) levels GROUP BY 1""",
    "slot peaks, exact, last day": """
        WITH day AS (SELECT service_class, exec_start_time, exec_end_time, slot_count
                     FROM stl_wlm_query WHERE exec_end_time > sysdate - 1)
        SELECT service_class, max(slots) FROM (
            SELECT service_class, sum(change) OVER (PARTITION BY service_class ORDER BY at) AS slots
            FROM (SELECT service_class, exec_start_time AS at, slot_count AS change FROM day
                  UNION ALL
                  SELECT service_class, exec_end_time, -slot_count FROM day) changes
        ) levels GROUP BY 1""",
    "who is queued now": """
        SELECT s.query, s.state, s.queue_time, i.text
        FROM stv_wlm_query_state s LEFT JOIN stv_inflight i USING (query)""",
    "recent statements": "SELECT * FROM stv_recents",
    "rule candidates by percentile": """
        SELECT service_class,
               percentile_cont(0.99) WITHIN GROUP (ORDER BY query_execution_time),
               percentile_cont(0.99) WITHIN GROUP (ORDER BY query_cpu_time),
               percentile_cont(0.99) WITHIN GROUP (ORDER BY query_temp_blocks_to_disk),
               percentile_cont(0.99) WITHIN GROUP (ORDER BY return_row_count)
        FROM svl_query_metrics_summary GROUP BY 1""",
    "longest waits, with their text": """
        SELECT TOP 35 w.query, q.querytxt, w.total_queue_time / 1000000 AS queue_seconds
        FROM stl_wlm_query w LEFT JOIN stl_query q ON q.query = w.query AND q.userid = w.userid
        WHERE w.queue_start_time >= dateadd(day, -7, current_date) AND w.total_queue_time > 0
        ORDER BY w.total_queue_time DESC""",
    "time by label": """
        SELECT label, sum(total_exec_time) FROM stl_wlm_query JOIN stl_query USING (query)
        GROUP BY 1""",
    "rule actions, with their text": """
        SELECT TOP 100 rule, action, querytxt FROM stl_wlm_rule_action JOIN stl_query USING (query)
        ORDER BY recordtime DESC""",
}


def seconds_for(connection, sql):
    began = time.perf_counter()
    if not connection.execute(sql, prepare=False).fetchall():
        sys.exit(f"no rows from: {sql}")
    return time.perf_counter() - began


def read_times(cluster, upstream, rounds):
    with ProxyProcess(upstream) as proxy:
        readers = {
            name: psycopg.connect(
                cluster.url(user, CONTROL_DATABASE), port=proxy.port, autocommit=True
            )
            for name, user in READERS.items()
        }
        medians = {}
        for name, sql in QUERIES.items():
            times = interleaved(readers, rounds, lambda reader, sql=sql: seconds_for(reader, sql))
            medians[name] = [statistics.median(each) for each in times.values()]
        for reader in readers.values():
            reader.close()
    return medians


async def write_cost(cluster, upstream, seconds):
    """The shares of a core that the store and its backend use, at RATE statements a second."""
    settings, policy = load(None, {"upstream": upstream}, {})
    manager = WorkloadManager(policy, settings, time.monotonic())
    store = Store(settings, manager)
    clients = [Client(Owner(), pid, "analyst", "postgres", "127.0.0.1") for pid in range(16)]
    await store.write_round()
    pid = cluster.sql("SELECT max(pid) FROM pg_stat_activity WHERE application_name ~ 'store'")
    in_proxy, before = 0.0, cpu_seconds(int(pid))
    for _ in range(seconds):
        for n in range(RATE):
            text = b"SELECT abalance FROM pgbench_accounts WHERE aid = %d" % n
            query = Query(clients[n % len(clients)], classify(text), text, time.monotonic())
            manager.submit(query, time.monotonic())
            manager.finish(query, COMPLETED, time.monotonic())
        began = time.process_time()
        await store.write_round()
        in_proxy += time.process_time() - began
        await asyncio.sleep(1)
    in_server = cpu_seconds(int(pid)) - before
    if not store.available or store.lost or manager.journal.skipped:
        sys.exit("not every statement was stored")
    await store.close()
    return in_proxy / seconds, in_server / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=10, help="of writing")
    options = parser.parse_args()
    with Cluster() as cluster:
        for role in (CONTROL_ROLE, *READERS.values()):
            cluster.add_login(role)
        upstream = install(cluster)
        progress(f"making {options.rows:,} rows of history")
        cluster.sql(
            "GRANT pg_monitor TO watcher;" + HISTORY.format(rows=options.rows), CONTROL_DATABASE
        )
        cluster.sql("VACUUM ANALYZE", CONTROL_DATABASE)
        in_proxy, in_server = uvloop.run(write_cost(cluster, upstream, options.seconds))
        medians = read_times(cluster, upstream, options.rounds)
        print(describe_setup(cluster), end="\n\n")
    rows = [[name, *(f"{each:.2f}" for each in times)] for name, times in medians.items()]
    print(markdown_table([f"seconds, {options.rows:,} rows", *READERS], rows), end="\n\n")
    print(
        f"Storing {RATE:,} statements a second takes {in_proxy:.2%} of a core in the proxy "
        f"and {in_server:.2%} in the server."
    )
    missed = [name for name, times in medians.items() if max(times) > GOAL_SECONDS]
    if missed:
        sys.exit(f"Over the goal of {GOAL_SECONDS:g} s: {'; '.join(missed)}.")


if __name__ == "__main__":
    run_benchmark(main)
