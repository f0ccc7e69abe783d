"""What an operator can do when one of pgwlm's own connections is refused, or finds no schema."""

import shlex
from urllib.parse import quote

import asyncpg

from pgwlm.policy.url import Options, netloc, place, servers


def refused_login(server: Options, error: asyncpg.PostgresError) -> str:
    said = f"PostgreSQL at {place(server)} refused the login: {error}"
    if isinstance(error, asyncpg.InvalidPasswordError):
        return f"{said}. Check that the role exists, and {_password_advice(server)}"
    if isinstance(error, asyncpg.InvalidAuthorizationSpecificationError):
        return f"{said}. Check the role in the URL, and that pg_hba.conf lets it in from this host"
    if isinstance(error, asyncpg.InvalidCatalogNameError):
        return f"{said}. Name another database in the URL, or create this one with `pgwlm install`"
    return said


def _password_advice(server: Options) -> str:
    for source in ("password_command", "password_file"):
        if source in server:
            return f"that {source} gives its password"
    if "password" in server:
        return "that the password in the URL or PGPASSWORD is that role's"
    return "put its password in PGPASSWORD or ~/.pgpass"


async def install_advice(connection: asyncpg.Connection, url: str) -> str:
    """For the database and the role of `connection`, which was made from `url`."""
    ((database, role),) = await connection.fetch("SELECT current_database(), current_user")
    server = servers(url)[0]
    address = quote(netloc(server), safe=":[]")  # a socket's directory has slashes
    admin_url = f"postgresql://ADMIN@{address}/{quote(database, safe='')}"
    if server["hostaddr"] not in ("", server["host"]):
        admin_url += f"?hostaddr={quote(server['hostaddr'], safe=':')}"
    command = shlex.join(["pgwlm", "install", "--upstream", admin_url, "--control-role", role])
    return f"With an administrator's role in place of ADMIN, run: {command}"
