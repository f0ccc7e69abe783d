"""Stand-ins for what managed services do differently."""

import pytest

from tests.harness import background


@pytest.mark.parametrize(
    ("function", "said"),
    [
        ("pg_last_wal_replay_lsn", "it reports"),
        ("pg_current_wal_insert_lsn", "the upstream reports"),
    ],
)
def test_a_replica_that_is_useless_without_wal_positions_is_pointed_out(
    new_db, new_replica, proxy, function, said
):
    db = new_db()
    db.execute(f"REVOKE EXECUTE ON FUNCTION {function} FROM PUBLIC")
    replica = new_replica(db)
    p = proxy("", "--replica", f"postgresql://127.0.0.1:{replica.port}", db=db)
    p.wait_for_log(f"replica 127.0.0.1:{replica.port} will take no statements, because {said} no")


def test_a_named_administrator_gets_past_a_full_queue_and_nobody_else_does(db, proxy, gate):
    db.role("admin", "rds_superuser")
    p = proxy(
        'superuser_queue_roles = "rds_superuser"\n[[queue]]\nname = "main"\nquery_concurrency = 1'
    )
    gate.hold(p.connect())
    admin, other = p.connect("admin"), p.connect()
    for connection in (admin, other):
        connection.execute("SET query_group = 'superuser'")
    waiter = background(other.execute, gate.sql)
    p.wait_for_metric("pgwlm_queue_waiting", 1, queue="main")
    gate.hold(admin)
    assert p.running("superuser") == 1
    gate.open()
    waiter.result(20)
