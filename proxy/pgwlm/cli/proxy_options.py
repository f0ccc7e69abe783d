"""The arguments and options of the commands that talk to a running proxy."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Http = Annotated[
    str | None,
    Option(
        metavar="HOST:PORT",
        help="The proxy's HTTP address, or the console link that it logged.  "
        "[default: 127.0.0.1:9439]",
    ),
]
Config = Annotated[
    Path | None, Option(metavar="FILE", help="Take http and http_token from this file.")
]
Fingerprint = Annotated[
    str, Argument(metavar="FINGERPRINT", help="As status and the history show it.")
]
