"""`pgwlm status`: the console's picture, in a terminal."""

import json
import os
import time
from typing import Annotated

import typer

from pgwlm.cli.failure import fail
from pgwlm.cli.proxy_options import Config, Http

REFRESH_SECONDS = 1.0


def command(
    http: Http = None,
    config: Config = None,
    queue: Annotated[
        str | None, typer.Option(metavar="NAME", help="List only this queue's statements.")
    ] = None,
    user: Annotated[
        str | None, typer.Option(metavar="NAME", help="List only this user's statements.")
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second.")] = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON; with --watch, a line each second.")
    ] = False,
) -> None:
    """Show a running proxy's queues, statements and recent rule actions.

    SQL and tags need the proxy's token: set PGWLM_HTTP_TOKEN.
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from pgwlm.cli.status_source import NoAnswer, StatusSource
    from pgwlm.cli.status_view import fitted_picture, picture
    from pgwlm.policy.errors import ConfigError

    try:
        source = StatusSource(http, config, os.environ, queue=queue, user=user)
        state = source.read()
        terminal = Console()
        if as_json:
            typer.echo(json.dumps(state, indent=None if watch else 2))
            while watch:
                time.sleep(REFRESH_SECONDS)
                typer.echo(json.dumps(source.read()))
        elif watch and terminal.is_terminal:
            with Live(console=terminal, screen=True, auto_refresh=False) as screen:
                while True:
                    try:
                        screen.update(fitted_picture(source.read(), terminal), refresh=True)
                    except NoAnswer as problem:  # it may only be restarting
                        screen.update(Text(str(problem), "red"), refresh=True)
                    time.sleep(REFRESH_SECONDS)
        else:
            terminal.print(picture(state))
            while watch:
                time.sleep(REFRESH_SECONDS)
                terminal.print("", picture(source.read()))
    except (ConfigError, NoAnswer) as problem:
        fail(problem)
    except KeyboardInterrupt:
        pass
