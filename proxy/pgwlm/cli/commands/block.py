"""`pgwlm block`: refuse one statement, whatever its constants."""

from typing import Annotated

import typer

from pgwlm.cli.proxy_options import Config, Fingerprint, Http


def command(
    fingerprint: Fingerprint,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Such as 1h.  [default: no end]")
    ] = None,
    message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For clients, as the error's hint.")
    ] = None,
    http: Http = None,
    config: Config = None,
) -> None:
    """Refuse the statements with this fingerprint, and cancel those that are running.

    This needs the proxy's token: set PGWLM_HTTP_TOKEN.
    """
    from pgwlm.cli.blocking import send

    send("block", fingerprint, {"for": duration, "message": message}, http, config)
