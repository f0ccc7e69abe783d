"""What `pgwlm block` and `pgwlm unblock` share."""

import os
from pathlib import Path

import typer

from pgwlm.cli.failure import fail
from pgwlm.cli.status_source import NoAnswer, StatusSource
from pgwlm.policy import values
from pgwlm.policy.errors import ConfigError


def send(
    verb: str, fingerprint: str, body: dict[str, str | None], http: str | None, config: Path | None
) -> None:
    try:
        path = f"/api/blocks/{values.fingerprint(fingerprint)}/{verb}"
        answer = StatusSource(http, config, os.environ).post(path, body)
    except (ValueError, ConfigError, NoAnswer) as problem:
        fail(problem)
    typer.echo(f"{answer['done'][0].upper()}{answer['done'][1:]}.")
    if not answer["stored"]:
        typer.echo("Schema wlm is out of reach, so only this process knows, until it restarts.")
