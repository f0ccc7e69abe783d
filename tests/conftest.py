"""Fixtures. Each xdist worker has one cluster, and each test a fresh database and roles in it."""

from contextlib import ExitStack

import hypothesis
import pytest

from pgwlm.cli.sandbox.cluster import Cluster, connection_url
from tests.harness import CONTROL_ROLE, PASSWORD, Database, Proxy, TcpRelay

hypothesis.settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("repeatable")

# Both take time at moments that no test chooses, and a backend that compiles ignores cancels.
STEADY = {"autovacuum": "off", "jit_above_cost": -1}


@pytest.fixture(scope="session")
def cluster():
    """Shared between tests. To stop or reconfigure a server, make one with `new_db`."""
    with Cluster(STEADY, password=PASSWORD) as shared:
        yield shared


@pytest.fixture(scope="session")
def template_cluster():
    with Cluster(STEADY, password=PASSWORD) as template:
        template.stop()
        yield template


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def db(cluster):
    database = Database(cluster)
    yield database
    database.disconnect_all()


@pytest.fixture
def gate(db):
    return db.gate()


@pytest.fixture
def new_db(cleanup, template_cluster):
    """Makes a Database in a cluster of its own. All of these share a system identifier."""

    def make(settings=None, hba=()):
        own = Cluster(settings, hba, password=PASSWORD, template=template_cluster)
        database = Database(cleanup.enter_context(own))
        cleanup.callback(database.disconnect_all)
        return database

    return make


@pytest.fixture
def new_replica(cleanup):
    """Makes a streaming replica of a Database's cluster."""
    return lambda database, settings=None: cleanup.enter_context(database.cluster.replica(settings))


@pytest.fixture
def tcp_relay(cleanup):
    def make(target_port):
        relay = TcpRelay(target_port)
        cleanup.callback(relay.close)
        return relay

    return make


@pytest.fixture
def table(db):
    """Creates `t (n int)`. Call it to count the rows."""
    db.execute("CREATE TABLE t (n int)")
    return lambda: db.value("SELECT count(*) FROM t")


@pytest.fixture
def proxy(db, cleanup):
    """Starts `pgwlm serve` with a policy's text and further flags."""
    started, databases = [], set()

    def start(policy="", *flags, db=db, control=CONTROL_ROLE, via=None, ready=True, **options):
        upstream = connection_url((via or db).port, control, db.name, PASSWORD)
        databases.add(db)
        started.append(Proxy(db.cluster, upstream, policy, flags, **options))
        if ready:
            started[-1].wait_ready()
        return started[-1]

    yield start
    with ExitStack() as checks:
        for each in started:
            checks.callback(each.finish)
        for each in started:
            each.disconnect_all()
        for database in databases:
            database.open_gates()  # a statement at a gate outlives its client, as it would directly
