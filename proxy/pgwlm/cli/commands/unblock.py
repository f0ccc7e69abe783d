"""`pgwlm unblock`: let a blocked statement run again."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    fingerprint: Annotated[
        str, typer.Argument(metavar="FINGERPRINT", help="As status and the history show it.")
    ],
    http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="The proxy, as for status.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take http and http_token from this file.")
    ] = None,
) -> None:
    """Lift the block on a fingerprint.

    This needs the proxy's token: set PGWLM_HTTP_TOKEN.
    """
    from pgwlm.cli.blocking import send

    send("unblock", fingerprint, {}, http, config)
