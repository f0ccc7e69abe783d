"""`pgwlm block`: refuse one statement, whatever its constants."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    fingerprint: Annotated[
        str, typer.Argument(metavar="FINGERPRINT", help="As status and the history show it.")
    ],
    duration: Annotated[
        str | None, typer.Option("--for", metavar="TIME", help="Such as 1h.  [default: no end]")
    ] = None,
    message: Annotated[
        str | None, typer.Option(metavar="TEXT", help="For clients, as the error's hint.")
    ] = None,
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The proxy, as for status.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take http and http_token from this file.")
    ] = None,
) -> None:
    """Refuse the statements with this fingerprint, and cancel those that are running.

    This needs the proxy's token: set PGWLM_HTTP_TOKEN.
    """
    from pgwlm.cli.blocking import send

    send("block", fingerprint, {"for": duration, "message": message}, http, config)
