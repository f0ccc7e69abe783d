"""`pgwlm install`: create or upgrade schema wlm."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

from pgwlm.cli.failure import fail

if TYPE_CHECKING:
    from pgwlm.control.store.schema import Installed

_APPLICATION_NAME = "pgwlm install"
_CREATE_TIMEOUT = 600.0  # before PostgreSQL 15 it waits for a checkpoint


def command(
    upstream: Annotated[
        str,
        typer.Option(
            metavar="URL",
            envvar="PGWLM_UPSTREAM",
            help="A database for pgwlm alone, as a superuser or the server's admin role. "
            "It is created if it is missing.",
        ),
    ],
    control_role: Annotated[
        str | None,
        typer.Option(
            metavar="ROLE",
            help="Grant this role what `pgwlm serve` needs. If it doesn't exist, it is created "
            "with the password in PGWLM_CONTROL_PASSWORD.",
        ),
    ] = None,
    shared_database: Annotated[
        bool,
        typer.Option(
            "--shared-database",
            help="Install beside other tables. pg_dump may then need --exclude-schema=wlm.",
        ),
    ] = False,
) -> None:
    """Create or upgrade schema wlm: the system tables and the probe functions."""
    import asyncio

    from pgwlm.control.connect import FAILURES, cause_of
    from pgwlm.control.store.schema import VERSION, InstallError
    from pgwlm.policy.errors import ConfigError
    from pgwlm.policy.load import load

    try:
        settings, _ = load(None, {"upstream": upstream}, {})
        done = asyncio.run(_install(settings.upstream, control_role, shared_database))
    except (ConfigError, InstallError, *FAILURES) as problem:
        fail(cause_of(problem))

    where = f'schema wlm in database "{done.database}"'
    if done.left_to is not None:
        typer.echo(f'Added the probe functions to {where}, which belongs to "{done.left_to}".')
        typer.echo("To upgrade the rest, or to let a control role write, run install as that role.")
    elif done.previous_version == 0:
        typer.echo(f"Created {where}, version {VERSION}.")
    elif done.previous_version < VERSION:
        typer.echo(f"Upgraded {where} from version {done.previous_version} to {VERSION}.")
        if done.previous_version == 1:
            typer.echo("Its earlier rows keep their SQL's constants until they expire.")
    else:
        typer.echo(f"The {where} is up to date, at version {VERSION}.")
    if control_role is not None and done.left_to is None:
        state = "was created as" if done.created_role else "may serve as"
        typer.echo(f'Role "{control_role}" {state} the control role.')
    if not done.probe:
        typer.echo(
            "The probe functions need a superuser, and were left out. Without them pgwlm estimates"
            " CPU time and reads, and can't measure memory. A superuser's install adds them."
        )
    for warning in done.warnings:
        typer.echo(f"warning: {warning}", err=True)


async def _install(url: str, control_role: str | None, shared_database: bool) -> "Installed":
    import asyncpg

    from pgwlm.control.connect import connect
    from pgwlm.control.store.schema import install
    from pgwlm.policy.url import parse_url

    try:
        connection = await connect(url, _APPLICATION_NAME)
    except asyncpg.InvalidCatalogNameError:
        name = parse_url(url).get("dbname")
        if not name:  # nobody asked for the default one
            raise
        await _create_database(url, name)
        connection = await connect(url, _APPLICATION_NAME)
    try:
        password = os.environ.get("PGWLM_CONTROL_PASSWORD")
        return await install(connection, control_role, password, shared_database)
    finally:
        await connection.close(timeout=1)


async def _create_database(url: str, name: str) -> None:
    import asyncpg

    from pgwlm.control.connect import FAILURES, cause_of, connect
    from pgwlm.control.store.schema import InstallError
    from pgwlm.policy.url import format_url, parse_url
    from pgwlm.sql.quoting import identifier

    try:
        server = await connect(
            format_url(parse_url(url) | {"dbname": "postgres"}), _APPLICATION_NAME
        )
        try:
            # template1 may hold tables, or be in use.
            create = f"CREATE DATABASE {identifier(name)} TEMPLATE template0"
            await server.execute(create, timeout=_CREATE_TIMEOUT)
        finally:
            server.terminate()
    except (asyncpg.DuplicateDatabaseError, asyncpg.UniqueViolationError):
        return  # another install was quicker
    except FAILURES as failure:
        raise InstallError(
            f'database "{name}" does not exist, and could not be created: {cause_of(failure)}.'
            " Run install as a role with CREATEDB, or have the database created first."
        ) from None
    typer.echo(f'Created database "{name}".')
