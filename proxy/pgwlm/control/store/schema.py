"""Creates and upgrades schema `wlm`.

Files in `sql/migrations` run once each, in the order of their numbers, and the last number is the
schema's version. The other files replace what they define, and run every time. A
change to one of those comes with a migration too, so that no earlier release undoes it.
"""

import inspect
import os
import re
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Final

import asyncpg

from pgwlm.control.store.harm import OWN_DATABASE, Neighbours, neighbours
from pgwlm.relay.credentials import scram_verifier
from pgwlm.sql.quoting import identifier, literal
from pgwlm.sql.system_names import SYSTEM_FUNCTIONS, SYSTEM_TABLES
from pgwlm.wlm.queues.histogram import BOUNDS

_SQL: Final = files("pgwlm.control") / "sql"
MIGRATIONS: Final = {
    int(file.name.partition("_")[0]): file
    for file in (_SQL / "migrations").iterdir()
    if file.name.endswith(".sql")
}
VERSION: Final = max(MIGRATIONS)
_DEFINITIONS: Final = (
    "views.sql",
    "priorities.sql",
    "service_classes.sql",
    "redshift.sql",
    "redshift_forms.sql",
    "redshift_history.sql",
    "fleet.sql",
)
FIRST_TOTALS: Final = (_SQL / "first_totals.sql").read_text("utf-8")
_MOST_COUNTED: Final = 500_000  # proxies can store nothing while it runs
_INSTALL_LOCK: Final = int.from_bytes(b"pgwlm", "big")
_LONG_TIMEOUT: Final = 24 * 3600.0

_IS_TEMPLATE: Final = "SELECT datistemplate FROM pg_database WHERE datname = current_database()"
_IS_SUPERUSER: Final = "SELECT rolsuper FROM pg_roles WHERE rolname = $1"
_OBJECTS: Final = """
    SELECT 'TABLE ' || oid::regclass AS name, relowner AS owner, relacl AS acl
    FROM pg_class WHERE relnamespace = 'wlm'::regnamespace AND relkind IN ('r', 'p', 'v', 'S')
    UNION ALL
    SELECT 'ROUTINE ' || oid::regprocedure, proowner, coalesce(proacl, acldefault('f', proowner))
    FROM pg_proc WHERE pronamespace = 'wlm'::regnamespace
"""

# The control role may write to every other table, so a new table needs no grant of its own.
_NOT_FOR_PROXIES: Final = ["schema_versions", "priorities"]

_SHARING: Final = (
    "in a shared database, pg_dump needs --exclude-schema=wlm when the database's owner or a member"
    " of pg_read_all_data runs it, history is part of other backups, and the subscribers of a later"
    " publication FOR ALL TABLES would stop."
)

# As a statement of its own, its text would reach pg_stat_statements and a log of DDL.
_CREATE_ROLE: Final = "DO $$BEGIN EXECUTE pg_catalog.current_setting('wlm.create_role'); END$$"
_WANTS_PLAIN_PASSWORD: Final = re.compile("plaintext passwords")  # Neon says so at the commit
_SENT_PLAIN_PASSWORD: Final = (
    "the server takes no hashed passwords, so it was sent the control role's password itself."
    " If the server logs every statement, its log now holds that password."
)


class InstallError(Exception):
    """Nothing was changed. The message names the cause and the fix."""


@dataclass(slots=True)
class Installed:
    database: str
    previous_version: int = 0
    left_to: str | None = None  # the owner, if the tables and views were left for it to upgrade
    probe: bool = False
    created_role: bool = False
    warnings: list[str] = field(default_factory=list)


async def installed_version(connection: asyncpg.Connection) -> int:
    """0 if there is no schema."""
    if not await connection.fetchval("SELECT to_regclass('wlm.schema_versions') IS NOT NULL"):
        return 0
    return int(await connection.fetchval("SELECT max(version) FROM wlm.schema_versions") or 0)


async def taken_names(connection: asyncpg.Connection) -> frozenset[str]:
    """The system names that some table or function outside schema wlm has too."""
    rows = await connection.fetch(
        """
        SELECT relname FROM pg_class WHERE relname = ANY ($1)
            AND relnamespace <> 'wlm'::regnamespace
        UNION
        SELECT proname FROM pg_proc WHERE proname = ANY ($2)
            AND pronamespace <> 'wlm'::regnamespace
        """,
        list(SYSTEM_TABLES),
        list(SYSTEM_FUNCTIONS),
    )
    return frozenset(name for (name,) in rows)


async def install(
    connection: asyncpg.Connection,
    control_role: str | None,
    password: str | None,
    shared_database: bool = False,
) -> Installed:
    """All or nothing. Other installs wait until `connection` closes.

    `password` is used only if the control role has to be created.
    """
    # Before the transaction, whose start is when the catalog caches learn of another install.
    await connection.execute(f"SELECT pg_advisory_lock({_INSTALL_LOCK})", timeout=_LONG_TIMEOUT)
    # The server gets a verifier if it will take one, so that no log of its has the password.
    verifier = password and scram_verifier(os.fsencode(password))
    try:
        try:
            return await _install(connection, control_role, verifier, shared_database)
        except asyncpg.PostgresError as error:
            if not (password and _WANTS_PLAIN_PASSWORD.search(str(error))):
                raise
        result = await _install(connection, control_role, password, shared_database)
        result.warnings.append(_SENT_PLAIN_PASSWORD)
        return result
    except asyncpg.InsufficientPrivilegeError as error:
        raise InstallError(
            f"{error.args[0]}. Run install as a superuser, or as an admin role that may create "
            "schemas in this database, and roles if the control role is new."
        ) from None
    except asyncpg.LockNotAvailableError:
        raise InstallError(
            "an open transaction is using schema wlm. End it, and run install again."
        ) from None


async def _install(
    connection: asyncpg.Connection, control_role: str | None, password: str | None, shared: bool
) -> Installed:
    async with connection.transaction():
        await connection.execute("SET LOCAL lock_timeout = '3s'; SET LOCAL statement_timeout = 0")
        database = await connection.fetchval("SELECT current_database()")
        owner, is_first = await _claim_schema(connection)
        if is_first and await connection.fetchval(_IS_TEMPLATE):
            raise InstallError(
                f'database "{database}" is a template, so every new database would get schema wlm.'
                f" Give the schema a database of its own: {OWN_DATABASE}."
            )
        result = Installed(database)
        result.probe = await connection.fetchval("SELECT current_setting('is_superuser')::bool")
        if control_role is not None:
            await _prepare_role(connection, control_role, password, result)
        if result.probe and not await connection.fetchval(_IS_SUPERUSER, owner):
            # Even reading the version could run that role's code, with a superuser's rights.
            result.left_to = owner
        else:
            result.previous_version = await _bring_up_to_date(connection, owner, control_role)
        if result.probe:
            await _define(connection, (_SQL / "probe.sql").read_text("utf-8"))
        # Asked last, when the tables are there for a publication to include.
        found = await neighbours(connection.fetch)
        if is_first:
            _refuse_harm(found, shared)
        result.warnings += [_SHARING] if is_first and found.table else found.harms()
    return result


def _refuse_harm(found: Neighbours, shared: bool) -> None:
    if found.publications:
        raise InstallError(
            f'publication "{found.publications[0]}" in database "{found.database}" would include'
            f" schema wlm, and its subscribers would stop. Give the schema a database of its own:"
            f" {OWN_DATABASE}."
        )
    if found.table and not shared:
        raise InstallError(
            f'database "{found.database}" has other tables, such as {found.table}. Give schema wlm'
            f" a database of its own: {OWN_DATABASE}. Or add --shared-database, if you accept"
            f" that {_SHARING}"
        )


async def _bring_up_to_date(
    connection: asyncpg.Connection, owner: str, control_role: str | None
) -> int:
    """Returns the version that was there."""
    previous_version = await installed_version(connection)
    if previous_version > VERSION:
        raise InstallError(
            f"schema wlm is at version {previous_version}, and this pgwlm knows only "
            f"up to {VERSION}. Run install from the newer release."
        )
    # Whoever upgrades it, the schema keeps one owner.
    await connection.execute(f"SET LOCAL ROLE {identifier(owner)}")
    await _migrate(connection, previous_version)
    for name in _DEFINITIONS:
        await _define(connection, (_SQL / name).read_text("utf-8"))
    await _grant_to_proxies(connection, control_role)
    await connection.execute("RESET ROLE")
    return previous_version


async def _claim_schema(connection: asyncpg.Connection) -> tuple[str, bool]:
    """Returns its owner, and whether this is the first install."""
    if await connection.fetchval("SELECT to_regnamespace('wlm') IS NULL"):
        await connection.execute("CREATE SCHEMA wlm")
        await _revoke_all(
            connection,
            "SELECT 'SCHEMA wlm' AS name, nspowner AS owner, nspacl AS acl"
            " FROM pg_namespace WHERE nspname = 'wlm'",
            [],
        )
    [(owner, is_mine, may_act, is_ours)] = await connection.fetch(
        """
        SELECT pg_get_userbyid(nspowner), pg_get_userbyid(nspowner) = current_user,
               pg_has_role(nspowner, 'USAGE'),
               EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid
                                              AND relname = 'schema_versions')
        FROM pg_namespace n WHERE nspname = 'wlm'
        """
    )
    if not is_ours and not is_mine:
        raise InstallError(
            f'a schema wlm that pgwlm did not make belongs to "{owner}". Rename it, or run '
            "install as that role."
        )
    if not may_act:
        raise InstallError(f'schema wlm belongs to "{owner}". Run install as that role.')
    return str(owner), not is_ours


async def _migrate(connection: asyncpg.Connection, previous_version: int) -> None:
    if previous_version == 0:
        await _define(
            connection,
            """
            CREATE TABLE wlm.schema_versions (
                version int PRIMARY KEY, installed_at timestamptz NOT NULL DEFAULT now()
            );
            GRANT USAGE ON SCHEMA wlm TO PUBLIC;
            GRANT SELECT ON wlm.schema_versions TO PUBLIC;
            """,
        )
    for version in sorted(number for number in MIGRATIONS if number > previous_version):
        await _define(connection, MIGRATIONS[version].read_text("utf-8"))
        await connection.execute("INSERT INTO wlm.schema_versions VALUES ($1)", version)
    if previous_version == 1:
        await connection.execute(FIRST_TOTALS, BOUNDS, _MOST_COUNTED, timeout=_LONG_TIMEOUT)


async def _define(connection: asyncpg.Connection, script: str) -> None:
    """Run a script, so that what it creates has only the privileges that it grants.

    Default privileges would otherwise open every user's SQL to, say, a read-only role. A script's
    GRANTs come last, each at the start of a line.
    """
    definitions, grant, grants = inspect.cleandoc(script).partition("\nGRANT ")
    existing = [row["name"] for row in await connection.fetch(_OBJECTS)]
    await connection.execute(definitions, timeout=_LONG_TIMEOUT)
    await _revoke_all(connection, _OBJECTS, existing)
    if grant:
        await connection.execute(grant + grants)


async def _revoke_all(connection: asyncpg.Connection, objects: str, spared: list[str]) -> None:
    revokes = await connection.fetchval(
        f"""
        SELECT string_agg(DISTINCT format('REVOKE ALL ON %s FROM %s', name,
            CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END), ';')
        FROM ({objects}) objects, aclexplode(acl) WHERE grantee <> owner AND name <> ALL ($1)
        """,
        spared,
    )
    if revokes:
        await connection.execute(revokes)


async def _prepare_role(
    connection: asyncpg.Connection, role: str, password: str | None, result: Installed
) -> None:
    if not await connection.fetchval("SELECT true FROM pg_roles WHERE rolname = $1", role):
        if not password:
            raise InstallError(
                f'role "{role}" does not exist. Set PGWLM_CONTROL_PASSWORD to have it created.'
            )
        create = f"CREATE ROLE {identifier(role)} LOGIN PASSWORD {literal(password)}"
        await connection.execute("SELECT set_config('wlm.create_role', $1, true)", create)
        await connection.execute(_CREATE_ROLE)
        result.created_role = True
    for needed in ("pg_monitor", "pg_signal_backend"):
        if await connection.fetchval("SELECT pg_has_role($1::name, $2, 'USAGE')", role, needed):
            continue
        grant = f"GRANT {needed} TO {identifier(role)}"
        try:
            async with connection.transaction():
                await connection.execute(grant)
        except asyncpg.InsufficientPrivilegeError:
            result.warnings.append(f"you may not grant {needed}. Have a superuser run: {grant}")


async def _grant_to_proxies(connection: asyncpg.Connection, control_role: str | None) -> None:
    """To the named role, and to those that an earlier install named."""
    [(earlier, tables)] = await connection.fetch(
        """
        SELECT ARRAY(SELECT pg_get_userbyid(grantee) FROM pg_class, aclexplode(relacl)
                     WHERE oid = 'wlm.proxies'::regclass AND privilege_type = 'INSERT'
                       AND grantee NOT IN (0, relowner)),
               string_agg(oid::regclass::text, ', ')
        FROM pg_class
        WHERE relnamespace = 'wlm'::regnamespace AND relkind IN ('r', 'p') AND relname <> ALL ($1)
          AND pg_has_role(relowner, 'USAGE')
        """,
        _NOT_FOR_PROXIES,
    )
    for role in filter(None, {*earlier, control_role}):
        await connection.execute(
            f"GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {identifier(role)};"
            f"GRANT TRUNCATE ON wlm.fleet_members TO {identifier(role)};"
            "GRANT EXECUTE ON FUNCTION wlm.fleet_exchange, wlm.fleet_compact"
            f" TO {identifier(role)};"
            f"GRANT SELECT ON wlm.priorities_in_force TO {identifier(role)}"
        )
