"""Stand-ins for what managed services do differently."""

import pytest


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
