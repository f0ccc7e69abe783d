"""The options of the commands that read the history."""

from pathlib import Path
from typing import Annotated

from typer import Option

Upstream = Annotated[
    str | None,
    Option(metavar="URL", help="The proxy's control database, as for `pgwlm serve`."),
]
Config = Annotated[
    Path | None, Option(metavar="FILE", help="A configuration that names the upstream.")
]
Since = Annotated[
    str,
    Option(
        metavar="WHEN",
        help='The start of the history: so long ago, as in "2h", or a time, as in'
        ' "2025-03-01 09:00". A time with no zone is local.',
    ),
]
Until = Annotated[str | None, Option(metavar="WHEN", help="Its end. Default: now.")]
Cores = Annotated[
    str | None, Option(metavar="N", help="The server's cores, if pgwlm can't see them.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
