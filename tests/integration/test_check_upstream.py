"""`pgwlm check --upstream`, against a real server."""

import json

import pytest

from tests.harness import CONTROL_ROLE, run_pgwlm

POLICY = """
[[queue]]
user_group = ["alice", "nobody_here"]

[[queue]]
rules = [{{ rule_name = "watch", predicate = "{metric} > 100", action = "abort" }}]
"""


@pytest.fixture
def check(tmp_path):
    def run(url, metric, *flags):
        path = tmp_path / "wlm.toml"
        path.write_text(POLICY.format(metric=metric))
        return run_pgwlm("check", str(path), "--upstream", url, *flags, check=False)

    return run


def test_it_names_each_source_and_the_groups_that_do_not_exist(db, check):
    result = check(db.url(CONTROL_ROLE), "query_cpu_time", "--json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["errors"]) == (0, [])
    assert report["sources"]["query_execution_time"] == "the relay"
    assert report["sources"]["blocking_count"] == "pg_stat_activity"
    (warning,) = report["warnings"]
    assert "nobody_here" in warning


def test_an_abort_rule_that_could_never_fire_is_an_error(db, check):
    result = check(db.url(CONTROL_ROLE), "query_memory_mb")
    assert result.returncode == 1
    assert "watch" in result.stderr and "query_memory_mb" in result.stderr
    assert "Metric sources on PostgreSQL" in result.stdout


def test_a_refused_login_is_one_line_without_the_password(db, check):
    result = check(db.url(CONTROL_ROLE, password="hunter2"), "query_cpu_time")
    assert result.returncode == 1
    assert "refused the login: password authentication failed" in result.stderr
    assert "hunter2" not in result.stdout + result.stderr
