"""`pgwlm why`: one statement's story."""

import json
from typing import Annotated

import typer

from pgwlm.cli.tuning.options import AsJson, Config, Upstream


def command(
    query_id: Annotated[
        int,
        typer.Argument(
            metavar="QUERY_ID",
            min=1,
            max=2**63 - 1,
            help="As in `pgwlm report`, the console, an error or the system tables.",
        ),
    ],
    upstream: Upstream = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Tell what a statement waited for, who was in its way, and how it ended."""
    from pgwlm.cli.tuning.looking_back import read_story
    from pgwlm.cli.tuning.report_text import story_lines

    found = read_story(config, {"upstream": upstream}, query_id)
    typer.echo(json.dumps(found, indent=2) if as_json else "\n".join(story_lines(found)))
