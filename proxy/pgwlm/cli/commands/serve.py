"""`pgwlm serve`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Option

from pgwlm.cli.failure import fail


def command(
    config: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A policy: TOML, or Redshift's JSON. Without one, a single automatic queue.",
        ),
    ] = None,
    upstream: Annotated[
        str | None,
        Option(metavar="URL", help="The server, and the role and database for monitoring it."),
    ] = None,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Where clients connect (127.0.0.1:5439).")
    ] = None,
    http: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="Metrics, health checks and console (127.0.0.1:9439)."),
    ] = None,
    tls_cert: Annotated[
        str | None, Option(metavar="FILE", help="The certificate shown to clients.")
    ] = None,
    tls_key: Annotated[str | None, Option(metavar="FILE", help="Its private key.")] = None,
    allow_from: Annotated[
        list[str] | None,
        Option(metavar="CIDR", help="A network whose clients may connect. Repeatable."),
    ] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Working memory to share among the queues.")
    ] = None,
    cores: Annotated[
        str | None, Option(metavar="N", help="The server's cores, if pgwlm can't see them.")
    ] = None,
    observe: Annotated[
        bool, Option("--observe", help="Measure and log, but hold, cancel and set nothing.")
    ] = False,
    cpu_priority: Annotated[
        bool | None,
        Option(
            "--cpu-priority/--no-cpu-priority",
            help="Renice heavy statements. Default: wherever pgwlm has the rights.",
        ),
    ] = None,
    fleet: Annotated[
        str | None, Option(metavar="NAME", help="Share the limits with proxies of this name.")
    ] = None,
    replica: Annotated[
        list[str] | None,
        Option(metavar="URL", help="A streaming replica for concurrency scaling. Repeatable."),
    ] = None,
    log_format: Annotated[str | None, Option(metavar="text|json", help="Default: text.")] = None,
) -> None:
    """Run the proxy. SIGHUP reloads it, SIGUSR2 restarts it with no outage, SIGTERM stops it."""
    flags = {name: value or None for name, value in locals().items() if name != "config"}
    flags["cpu_priority"] = cpu_priority

    import uvloop

    from pgwlm.cli.configuration import Sources
    from pgwlm.cli.server import Server
    from pgwlm.policy.errors import ConfigError

    async def serve() -> None:
        await Server(Sources(config, flags, os.environ)).run()

    try:
        uvloop.run(serve())
    except ConfigError as error:
        fail(error)
