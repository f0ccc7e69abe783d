"""What stands between the clients and the server in bench.protection, and at which sizes."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import psycopg

from bench.pgbouncer import PgBouncer
from bench.protection_load import CLASSES
from pgwlm.cli.sandbox.cluster import connection_url
from pgwlm.cli.sandbox.host import SandboxError
from pgwlm.cli.sandbox.proxy import CONTROL_ROLE, ProxyProcess

SHARED_LOGIN = "everyone"
LOGINS = (SHARED_LOGIN, *CLASSES)

IDLE = "idle"
DIRECT = "direct"
IDEAL = "ideal scheduler (estimated)"
SHARED_POOL = "PgBouncer, one pool"
ROLE_POOLS = "PgBouncer, pool per role"
MANUAL = "pgwlm manual"
AUTOMATIC = "pgwlm automatic"
COLD = "pgwlm automatic, cold"
UNNICED = "pgwlm --no-cpu-priority"
MEASURING = "pgwlm, pg_monitor only"  # as on a managed service: no /proc and no CPU priority
DIRECT_CALLS = "direct, flood of calls"  # each on a new connection, in new text
CALLS = "pgwlm automatic, flood of calls"


class Contender(NamedTuple):
    kind: str
    sizes: tuple[int, ...] = ()  # of its one pool, or for each of CLASSES

    def __str__(self):
        return f"{self.kind} ({'/'.join(map(str, self.sizes))})" if self.sizes else self.kind


def manual_policy(sizes):
    queues = [
        f'[[queue]]\nname = "{name}"\nuser_group = ["{name}"]\nquery_concurrency = {slots}\n'
        for name, slots in zip(CLASSES, sizes, strict=True)
    ]
    return "\n".join(["short_query_queue = false", *queues])


def _fill_pool(url, size):
    """PgBouncer connects on demand, and under load that alone takes seconds."""
    with ExitStack() as stack:
        for _ in range(size):
            stack.enter_context(psycopg.connect(url)).execute("SELECT 1")


@contextmanager
def started(contender, cluster, upstream, renice):
    """Gives each class's URL. Only those that tell classes apart by role get a login for each."""
    kind, sizes = contender
    users = dict.fromkeys(LOGINS, cluster.password)
    by_role = kind in (ROLE_POOLS, MANUAL)
    with ExitStack() as stack:
        if kind in (IDLE, DIRECT, DIRECT_CALLS, IDEAL):
            port = cluster.port
        elif kind in (SHARED_POOL, ROLE_POOLS):
            pools = {
                name: f"dbname=postgres pool_size={size}"
                for name, size in zip(CLASSES if by_role else ["postgres"], sizes, strict=True)
            }
            settings = {"pool_mode": "transaction", "server_round_robin": 1}
            port = stack.enter_context(PgBouncer(cluster.port, users, settings, pools=pools)).port
            for name, size in zip(pools, sizes, strict=True):
                user = name if by_role else SHARED_LOGIN
                _fill_pool(connection_url(port, user, name, cluster.password), size)
        else:
            policy = manual_policy(sizes) if kind == MANUAL else ""
            nices = renice and kind not in (MANUAL, UNNICED, MEASURING)
            flags = [] if nices else ["--no-cpu-priority"]
            url = cluster.url(CONTROL_ROLE) if kind == MEASURING else upstream  # no schema wlm
            proxy = stack.enter_context(ProxyProcess(url, policy, flags))
            port = proxy.port
            if nices and (verdict := proxy.wait_for_log("--cpu-priority (.*)")[1]) != "is on":
                raise SandboxError(f"--cpu-priority {verdict} Or pass --no-renice.")
        yield {
            name: connection_url(
                port,
                name if by_role else SHARED_LOGIN,
                name if kind == ROLE_POOLS else "postgres",
                cluster.password,
            )
            for name in CLASSES
        }
