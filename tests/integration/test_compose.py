"""docker-compose.yml: what Compose makes of it, and its services run as plain processes."""

import json
import re
from pathlib import Path

import psycopg
import pytest

from pgwlm.cli.sandbox.cluster import connection_url
from pgwlm.cli.sandbox.host import LOOPBACK
from pgwlm.cli.sandbox.proxy import DIRECT_HTTP
from tests.harness import compose, require, wait_until
from tests.harness.programs import run


@pytest.fixture(scope="module")
def services():
    return compose.services()


@pytest.fixture
def stack(cleanup):
    return compose.Stack(cleanup)


def connect(stack, service, port=5439, password="app", database="app"):
    url = connection_url(stack.port(service, port), "app", database, password)
    return psycopg.connect(url, autocommit=True)


def fetch(stack, service, port, path):
    with DIRECT_HTTP.open(f"http://{LOOPBACK}:{stack.port(service, port)}{path}") as response:
        return response.read().decode()


def test_ports_are_published_on_loopback_only_and_the_servers_not_at_all(services):
    published = {name: service.get("ports", []) for name, service in services.items()}
    assert {port["host_ip"] for ports in published.values() for port in ports} == {LOOPBACK}
    assert published["postgres"] == published["replica"] == []


def test_every_lasting_service_has_a_health_check(services):
    assert [name for name in services if "healthcheck" not in services[name]] == ["install"]


def test_no_password_is_in_an_argument_list(monkeypatch):
    for name in ("POSTGRES", "APP", "CONTROL", "REPLICATION", "GRAFANA"):
        monkeypatch.setenv(f"{name}_PASSWORD", "tell-nobody")
    for name, service in compose.services().items():
        environment = service.pop("environment", {})
        assert all(environment[key] == "tell-nobody" for key in environment if "PASSWORD" in key)
        assert "tell-nobody" not in json.dumps(service), name


def test_every_mounted_file_exists(services):
    volumes = [volume for service in services.values() for volume in service.get("volumes", [])]
    sources = [Path(volume["source"]) for volume in volumes if volume["type"] == "bind"]
    assert sources
    assert [source for source in sources if not source.exists()] == []


def test_a_query_through_the_stack_reaches_history_and_prometheus(stack):
    require("prometheus")
    stack.up("pgwlm")
    stack.up("prometheus")
    with connect(stack, "pgwlm") as client:
        client.execute("SET query_group TO etl")
        client.execute("CREATE TABLE loaded AS SELECT 1 AS n")
    with connect(stack, "pgwlm", database="pgwlm") as client:
        wait_until(lambda: client.execute("SELECT count(*) FROM stl_wlm_query").fetchone()[0])

    def prometheus(path):
        return json.loads(fetch(stack, "prometheus", 9090, f"/api/v1/{path}"))["data"]

    query = 'query?query=sum(pgwlm_queries_total{queue="etl"})>0'
    wait_until(lambda: prometheus(query)["result"], "a scrape", timeout=60)
    assert prometheus("rules")["groups"]
    metrics = fetch(stack, "pgwlm", 9439, "/metrics")
    run(require("promtool"), "check", "metrics", input=metrics, check=True)
    assert not re.search("WARNING|ERROR|Traceback", stack.log("pgwlm")), stack.log("pgwlm")
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        connect(stack, "pgwlm", password="wrong")


def test_the_fleet_profile_serves_from_two_proxies_beside_a_replica(stack):
    stack.up("pgwlm-a")
    stack.up("pgwlm-b")
    with (
        connect(stack, "pgwlm-a") as first,
        connect(stack, "pgwlm-b") as second,
        connect(stack, "replica", 5432) as replica,
    ):
        assert first.pgconn.ssl_in_use
        first.execute("CREATE TABLE shared AS SELECT 7 AS n")
        assert second.execute("SELECT n FROM shared").fetchall() == [(7,)]
        wait_until(lambda: replica.execute("SELECT to_regclass('shared')").fetchone()[0])
        assert replica.execute("SELECT pg_is_in_recovery()").fetchone()[0]
    for name in ("pgwlm-a", "pgwlm-b"):
        assert not re.search("ERROR|Traceback", stack.log(name)), stack.log(name)
