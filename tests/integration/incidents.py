"""A bad few seconds, for the tests that look back at them."""

import json

from pgwlm.cli.sandbox.cluster import SUPERUSER
from tests.harness import background, wait_until

TOKEN = "open-sesame"
WITH_TOKEN = {"Authorization": f"Bearer {TOKEN}"}
POLICY = f"""
http_token = "{TOKEN}"
sample_interval = "50ms"

[[queue]]
name = "dashboards"
user_group = ["bi"]
query_concurrency = 1

[[queue]]
name = "adhoc"
query_concurrency = 1
"""


def state(proxy):
    return json.loads(proxy.get("/api/state", WITH_TOKEN)[1])


def hold_lock(db, user="loader"):
    """An idle transaction, on a direct connection, with a lock on table `sales`."""
    db.execute("CREATE TABLE IF NOT EXISTS sales (note text)")
    holder = db.connect(db.role(user), autocommit=False, application_name="nightly")
    holder.execute("UPDATE sales SET note = 'hunter2'")
    return holder


def read_behind_alter(proxy, db):
    """Three dashboards, stuck behind a direct ALTER TABLE that waits. Returns the futures."""
    alter = background(db.connect(SUPERUSER).execute, "ALTER TABLE sales ADD n int")
    wait_until(lambda: db.value("SELECT count(*) FROM pg_locks WHERE NOT granted"))
    user, reads = db.role("metabase", "bi"), []
    for sent in (1, 2, 3):
        reads.append(background(proxy.connect(user).execute, "SELECT count(*) FROM sales"))
        wait_until(lambda n=sent: (s := state(proxy))["running_total"] + s["waiting_total"] == n)
    return [alter, *reads]


def block_dashboards(proxy, db):
    """Returns the culprit's pid, once all is well again."""
    holder = hold_lock(db)
    stuck = read_behind_alter(proxy, db)

    def all_are_late():
        seen = state(proxy)
        rows = seen["running"] + seen["waiting"]
        return min(row["queue_time"] + row["execution_time"] for row in rows) > 1.5

    wait_until(all_are_late)
    holder.rollback()
    for each in stuck:
        each.result(20)
    return holder.info.backend_pid
