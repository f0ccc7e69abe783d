"""`pgwlm check`: validate a configuration and show it as pgwlm understood it."""

import json
import os
import time
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pgwlm.cli.failure import fail

if TYPE_CHECKING:
    from pgwlm.control.survey import Survey
    from pgwlm.policy.model import Policy


def command(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="TOML, or a Redshift wlm_json_configuration.")
    ],
    upstream: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="Also ask this server which metrics and groups it really has."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Validate a configuration, and print its queues, rules and warnings."""
    from pgwlm.policy.describe import describe
    from pgwlm.policy.errors import ConfigError
    from pgwlm.policy.load import load

    try:
        settings, policy = load(file, {"upstream": upstream}, os.environ)
        server = (
            _ask(settings.upstream, policy, settings.cores, settings.fleet) if upstream else None
        )
    except ConfigError as problem:
        fail(problem)

    warnings = [*policy.warnings, *(server.warnings if server else ())]
    problems, policy = (server.problems, server.policy) if server else ([], policy)
    if as_json:
        report = describe(policy) | {"warnings": warnings}
        if server:
            report |= {"sources": server.sources, "errors": problems}
            report["changes"] = [asdict(change) for change in server.changes.current.values()]
            report |= {"cores": server.cores, "cores_source": server.cores_source}
        typer.echo(json.dumps(report, indent=2))
    else:
        _print(policy, settings.timezone, server, warnings)
    if problems:
        fail(*(f"{file}: {text}" for text in problems))
    if not as_json:
        count = {0: "no warnings", 1: "1 warning"}.get(len(warnings), f"{len(warnings)} warnings")
        typer.echo(f"{file} is valid, with {count}.")


def _ask(url: str, policy: "Policy", cores: int | None, fleet: str | None) -> "Survey":
    import asyncio

    from pgwlm.control.connect import FAILURES, cause_of
    from pgwlm.control.survey import survey
    from pgwlm.policy.errors import ConfigError

    try:
        return asyncio.run(survey(url, policy, cores, fleet))
    except FAILURES as failure:
        raise ConfigError(f"--upstream: {cause_of(failure)}") from None


def _print(
    policy: "Policy", timezone: str | None, server: "Survey | None", warnings: list[str]
) -> None:
    from pgwlm.policy import schedule
    from pgwlm.policy.model import METRICS
    from pgwlm.policy.summary import summary

    lines = [*summary(policy), ""]
    minute = schedule.minute_of_week(time.time(), timezone)
    overlaid = [
        f'Queue "{queue.name}" is in its schedule {schedule.in_words(period)}'
        for queue in policy.queues
        for period in schedule.periods_at(queue, minute)
    ]
    if server:
        made, unused = server.changes.current, server.changes.problems
        overlaid += [change.in_words() for key, change in made.items() if key not in unused]
    if overlaid:
        lines += ["In force now, over the above:", *[f"  {line}" for line in overlaid], ""]
    if server:
        version = server.server_version // 10000
        lines += [f"The server's cores: {server.cores}, {server.cores_source}.", ""]
        lines.append(f"Metric sources on PostgreSQL {version} ({server.cores} cores):")
        lines += [f"  {name:<28}{server.sources.get(name, 'none')}" for name in METRICS]
        lines.append("")
    lines += [f"warning: {warning}" for warning in warnings]
    typer.echo("\n".join(lines))
