"""The demo's steps, and what it prints."""

import os
import secrets
from contextlib import ExitStack, suppress
from importlib.resources import files

import asyncpg
import uvloop
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from pgwlm.cli.demo import load
from pgwlm.cli.sandbox.cluster import Cluster, connection_url
from pgwlm.cli.sandbox.host import SandboxError
from pgwlm.cli.sandbox.proxy import CONTROL_DATABASE, CONTROL_ROLE, ProxyProcess, install

_USER = "analyst"
_DATABASE = "postgres"
_RULE_EXAMPLES = {
    "large_result": "/* query_group='dashboard' */ SELECT id FROM orders LIMIT 20000",
    "not_a_dashboard": "/* query_group='dashboard' */ SELECT pg_sleep(1.5)",
    "runaway": "SELECT count(*) FROM orders a, orders b WHERE a.amount < b.amount",
}

console = Console(highlight=False, markup=False, soft_wrap=True)


def run(seconds: int, keep: bool) -> None:
    token = secrets.token_urlsafe(16)
    with ExitStack() as stack:
        with _step("Starting PostgreSQL and loading orders"):
            cluster = stack.enter_context(Cluster())
            cluster.add_login(_USER)
            cluster.sql(f"SET ROLE {_USER}; {_read('shop.sql')}")
            cluster.add_login(CONTROL_ROLE)
            upstream = install(cluster)
        with ProxyProcess(upstream) as unconfigured:
            _compare(cluster, unconfigured, seconds)
        policy = _read("policy.toml")
        proxy = stack.enter_context(ProxyProcess(upstream, policy, env={"PGWLM_HTTP_TOKEN": token}))
        url = _url(cluster, proxy.port)
        console.print("\n2. Rules, under this policy\n", style="bold")
        console.print(policy, style="dim")
        uvloop.run(_show_rules(proxy, url))
        if keep:
            _stay_up(cluster, proxy, url, token)


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _url(cluster: Cluster, port: int) -> str:
    return connection_url(port, _USER, _DATABASE, cluster.password)


def _step(text: str) -> Progress:
    """A line with a running clock, for use in `with`."""
    columns = SpinnerColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
    progress = Progress(*columns, console=console)
    progress.add_task(text)
    return progress


def _compare(cluster: Cluster, proxy: ProxyProcess, seconds: int) -> None:
    clients = min(12 * (os.cpu_count() or 1), 144)
    console.print("\n1. One login, no configuration\n", style="bold")
    console.print(
        f"{load.DASHBOARDS_PER_SECOND} dashboard queries a second, beside a flood of "
        f"{clients} clients that run heavy queries."
    )
    runs = {
        "idle server": (cluster.port, 0, max(seconds // 4, 1)),
        "flood, without pgwlm": (cluster.port, clients, seconds),
        "flood, with pgwlm": (proxy.port, clients, seconds),
    }
    headings = "dashboard p50", "dashboard p95", "heavy queries/s"
    table = Table("", *(Column(heading, justify="right") for heading in headings))
    for name, (port, heavy_clients, duration) in runs.items():
        with _step(f"Measuring: {name}"):
            result = uvloop.run(load.measure(_url(cluster, port), heavy_clients, duration))
        latencies = (f"{result.percentile(percent) * 1000:,.1f} ms" for percent in (50, 95))
        throughput = f"{result.heavy_queries / result.seconds:.2f}" if heavy_clients else ""
        table.add_row(name, *latencies, throughput)
    console.print(table)
    console.print(f"Latencies leave out the first {load.WARM_UP:.0%} of each run.", style="dim")


async def _show_rules(proxy: ProxyProcess, url: str) -> None:
    with ExitStack() as stack:
        connection = await asyncpg.connect(url, ssl=False)
        stack.callback(connection.terminate)
        for rule, statement in _RULE_EXAMPLES.items():
            console.print(f"=> {statement}", style="cyan")
            try:
                answer = await connection.execute(statement)
            except asyncpg.QueryCanceledError as error:
                answer = f"ERROR {error.sqlstate}: {error}".replace("\n", "\n           ")
            console.print(f"   client: {answer}")
            console.print(f"   log:    {proxy.wait_for_log(f'.*{rule}.*')[0]}\n")


def _stay_up(cluster: Cluster, proxy: ProxyProcess, url: str, token: str) -> None:
    with suppress(KeyboardInterrupt):
        console.print(f"Connect:  {cluster.bin / 'psql'} {url}")
        history = connection_url(proxy.port, _USER, CONTROL_DATABASE, cluster.password)
        console.print(f"History:  {cluster.bin / 'psql'} {history}")
        console.print(f"Console:  {proxy.http_url}/#token={token}")
        console.print(f"Policy:   {proxy.config_path} (after an edit: kill -HUP {proxy.pid})")
        console.print(f"Log:      {proxy.log_path}")
        console.print("Press Ctrl-C to stop, and to remove everything.", style="bold")
        status = proxy.process.wait()
        raise SandboxError(f"pgwlm ended with status {status}. Its log:\n{proxy.log()}")
