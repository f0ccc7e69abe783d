"""What schema wlm does to a database that also serves an application."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Final

import asyncpg

OWN_DATABASE: Final = "name a new one in --upstream, such as pgwlm, and install creates it"

# pg_dump fails on a table that the role may not read, or reads under a row security policy.
_NEIGHBOURS: Final = """
    SELECT current_database(),
           (SELECT min(oid::regclass::text) FROM pg_class c
            WHERE relkind IN ('r', 'p', 'm', 'f') AND relpersistence <> 't' AND oid >= 16384
              AND relnamespace <> to_regnamespace('wlm')
              AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass
                                                      AND objid = c.oid AND deptype = 'e')),
           ARRAY(SELECT pubname::text FROM pg_publication WHERE puballtables
                 UNION SELECT pubname FROM pg_publication_tables WHERE schemaname = 'wlm'),
           ARRAY(SELECT rolname::text FROM pg_roles role, pg_database d, pg_namespace n
                 WHERE datname = current_database() AND nspname = 'wlm' AND rolcanlogin
                   AND NOT pg_has_role(role.oid, nspowner, 'USAGE')
                   AND CASE WHEN pg_has_role(role.oid, 'pg_read_all_data', 'USAGE')
                            THEN NOT rolbypassrls ELSE role.oid = datdba END
                 ORDER BY 1 LIMIT 5)
    WHERE to_regnamespace('wlm') IS NOT NULL
"""


@dataclass(frozen=True, slots=True)
class Neighbours:
    database: str = ""
    table: str | None = None  # one of those that are neither pgwlm's nor an extension's
    publications: tuple[str, ...] = ()  # that include the schema
    cannot_dump: tuple[str, ...] = ()  # the database's owner, and members of pg_read_all_data

    def harms(self) -> list[str]:
        where = f'schema wlm in database "{self.database}"'
        move = f"Give the schema a database of its own ({OWN_DATABASE}), and drop it here."
        harms = [
            f'{where} is part of publication "{name}", which stops its subscribers. {move}'
            for name in self.publications
        ]
        if self.table and self.cannot_dump:
            roles = ", ".join(f'"{role}"' for role in self.cannot_dump)
            harms.append(
                f"{where} makes pg_dump fail for {roles}, unless it is given"
                f" --exclude-schema=wlm. {move}"
            )
        return harms


async def neighbours(fetch: Callable[[str], Awaitable[list[asyncpg.Record]]]) -> Neighbours:
    """There are none while the schema is missing."""
    for database, table, publications, cannot_dump in await fetch(_NEIGHBOURS):
        return Neighbours(database, table, tuple(publications), tuple(cannot_dump))
    return Neighbours()
