"""`pgwlm route`: which queue a statement would go to, and why."""

import os
from pathlib import Path
from typing import Annotated

import typer

from pgwlm.cli.failure import fail


def command(
    user: Annotated[str, typer.Option(metavar="ROLE", help="The role that logs in.")],
    config: Annotated[Path | None, typer.Option(metavar="FILE", help="The policy.")] = None,
    group: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE", help="A role that the user is a member of. Repeatable."),
    ] = None,
    query_group: Annotated[str, typer.Option(metavar="LABEL", help="As by SET query_group.")] = "",
    sql: Annotated[
        str, typer.Option(metavar="TEXT", help="The statement, with its comments.")
    ] = "",
    database: Annotated[str, typer.Option(metavar="NAME", help="The database.")] = "",
    application_name: Annotated[str, typer.Option(metavar="NAME", help="The client's name.")] = "",
    service_class: Annotated[
        str, typer.Option(metavar="QUEUE", help="As by SET serviceclass.")
    ] = "",
    superuser: Annotated[bool, typer.Option("--superuser", help="The user is one.")] = False,
) -> None:
    """Say which queue a statement would go to, and why. Needs no server."""
    from pgwlm.policy.errors import ConfigError
    from pgwlm.policy.load import load
    from pgwlm.sql.classify import classify
    from pgwlm.sql.statement import UNKNOWN
    from pgwlm.wlm.queues.router import Router
    from pgwlm.wlm.queues.selectors import Identity, with_settings

    try:
        _, policy = load(config, {}, os.environ)
    except ConfigError as problem:
        fail(problem)

    text = os.fsencode(sql)
    statement = classify(text) if sql else UNKNOWN
    labels = statement.leading_settings | statement.using
    who = Identity(
        frozenset([user, *(group or ())]),
        superuser,
        database,
        application_name,
        labels.get("query_group", query_group),
        labels.get("serviceclass", service_class),
    )
    router = Router(policy)
    routes = router.routes(with_settings(who, router.usable_tags(who, statement.tags)))
    if routes.problem:
        fail(f"the statement would be refused: {routes.problem}")

    route = routes.pick(statement, text)
    typer.echo(f"queue: {route.queue.name}\nwhy:   {route.reason}")
    for other in routes.matching(statement, text):
        if other.queue.name != route.queue.name:
            typer.echo(f"later: {other.queue.name}, by {other.reason} (open to a hop)")
    if not statement.needs_slot:
        typer.echo("note:  this statement takes no slot")
    elif statement.light:
        typer.echo("note:  when the queue is full, this statement may use the short lane")
