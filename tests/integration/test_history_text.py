"""What `history_text` lets into the tables, the log and the console."""

import json
import re
from contextlib import suppress

import psycopg
import pytest

from tests.harness import wait_until
from tests.harness.programs import run

POLICY = """
[[queue]]
name = "watched"
query_group = ["watched"]
query_concurrency = 5
observe = true

[[queue]]
name = "q"
query_concurrency = 5

[[queue.rules]]
rule_name = "every_row"
predicate = ["return_row_count > 0"]
action = "log"
"""
STATEMENTS = [
    "/* job='nightly' */ SELECT md5('S01'), $$S02$$ -- was 'S03'",
    "UPDATE t SET\n-- n = 'S04',\n-- serviceclass = 'S05',\nn = length('S06')",
    "DO $$ DECLARE pw text := 'S07'; BEGIN PERFORM pw::int; END $$",
    "SELECT 'S08" + " " * 9000 + "'",
    *(
        statement
        for group in ("q", "watched")
        for setting in ("priority", "adjusttime", "wlm_query_slot_count")
        for statement in (
            f"RESET ALL; SET query_group TO {group}; SET {setting} TO 'S09\" S10'",
            "SELECT count(*) FROM t",
        )
    ),
]


@pytest.mark.parametrize(
    ("mode", "first"),
    [("", "SELECT md5($1), $2"), ("none", ""), ("full", STATEMENTS[0])],
    ids=["default", "none", "full"],
)
def test_constants_are_kept_only_on_request(db, proxy, gate, table, mode, first):
    db.install()
    p = proxy(POLICY, env={"PGWLM_HISTORY_TEXT": mode, "PGWLM_HTTP_TOKEN": "t"})
    wait_until(lambda: db.rows("TABLE wlm.live_progress"), "the store")
    alice = p.connect()
    for statement in STATEMENTS:
        with suppress(psycopg.DatabaseError):
            alice.execute(statement)
    gate.hold(p.connect(), f"{gate.sql}, 'S11'")
    wait_until(lambda: db.rows("SELECT FROM wlm.live_queries WHERE outcome = 'Running'"))
    wait_until(lambda: db.value("SELECT count(*) FROM wlm.query_log WHERE kind = 'select'") == 8)

    def secrets(text):
        return set(re.findall(r"\bS\d\d\b", text))

    dump = run(db.cluster.bin / "pg_dump", db.url("postgres"), check=True).stdout
    console = json.loads(p.get("/api/state", {"Authorization": "Bearer t"})[1])
    history = "SELECT querytxt, tags ->> 'job' FROM wlm.svv_wlm_query_history ORDER BY query"
    assert db.rows(history)[0] == (first, "nightly")
    assert secrets(console["running"][0]["sql"]) == {"S11"}
    if mode == "full":
        assert len(secrets(dump)) == 11
        assert {"S01", "S09"} <= secrets(p.settled_log())
    else:
        assert secrets(dump) == secrets(p.settled_log()) == set()
        assert secrets(json.dumps(console)) == {"S11"}
        errors = db.rows("SELECT error_string FROM wlm.stl_wlm_error")
        assert ("adjusttime $1 is not a number of at least 0",) in errors
