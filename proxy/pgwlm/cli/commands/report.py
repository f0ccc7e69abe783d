"""`pgwlm report`: what happened in a period."""

import json

import typer

from pgwlm.cli.tuning.options import AsJson, Config, Cores, Since, Until, Upstream


def command(
    upstream: Upstream = None,
    config: Config = None,
    since: Since = "24h",
    until: Until = None,
    cores: Cores = None,
    as_json: AsJson = False,
) -> None:
    """Show a period's waits, slow spells and their causes, costs and rule actions."""
    from pgwlm.cli.tuning.looking_back import read_report
    from pgwlm.cli.tuning.report_text import report_lines

    found = read_report(config, {"upstream": upstream, "cores": cores}, since, until)
    typer.echo(json.dumps(found, indent=2) if as_json else "\n".join(report_lines(found)))
