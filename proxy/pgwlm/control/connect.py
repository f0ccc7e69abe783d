"""Opens the proxy's own connections to the server."""

import asyncio
import getpass
import os
import ssl
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Final

import asyncpg
from asyncpg.connect_utils import SessionAttribute

from pgwlm.control import verified_login
from pgwlm.control.advice import refused_login
from pgwlm.control.password import find_password
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.url import Options, place, servers
from pgwlm.relay import own_connections
from pgwlm.relay.addresses import look_up, try_each
from pgwlm.relay.refusal import CANNOT_CONNECT_NOW, Refusal, network_cause
from pgwlm.relay.upstream import Upstream, pinned_context

CONNECT_TIMEOUT: Final = 5.0
COMMAND_TIMEOUT: Final = 5.0
_TRIAL_INTERVAL: Final = 60.0  # rare, since a login may run password_command and be logged

# Everything that a lost, refused or hung connection can raise. TimeoutError is an OSError.
FAILURES: Final = (
    OSError,
    UnicodeError,  # for a host name that can't be looked up, such as one with two dots in a row
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
)

# A control role that is kept read-only says nothing of what clients may do.
ROLE: Final = """
    SELECT pg_is_in_recovery(),
        pg_is_in_recovery() OR setting::bool AND source NOT IN ('user', 'database user')
    FROM pg_settings WHERE name = 'default_transaction_read_only'"""
_IDEAL: Final = 2
# Being read-only chooses among hosts. Of the one in use, logins too ask only about recovery.
_OF_ONE_HOST: Final = {"read-write": "primary", "read-only": ""}

_SETTINGS: Final = {
    # No object that a user can create may stand in for a built-in one.
    "search_path": "pg_catalog,pg_temp",
    "jit": "off",
    "max_parallel_workers_per_gather": "0",
    "default_transaction_isolation": r"read\ committed",
    "idle_session_timeout": "0",
}

_Pause = Callable[[], AbstractContextManager[None]]


class NoPasswordError(ConnectionError):
    """The server is up, but the command or file that gives the control role's password fails."""


class UnsuitableError(ConnectionError):
    """A server is up, but not of the kind that target_session_attrs asks for."""


def cause_of(failure: BaseException) -> str:
    """For a message. Some failures, such as a timeout, have no text of their own."""
    if isinstance(failure, asyncpg.InternalClientError):  # after a FATAL between two statements
        return "the server ended the connection"
    unnamed = "no answer in time" if isinstance(failure, TimeoutError) else type(failure).__name__
    return str(failure) or unnamed


def is_refusal(failure: BaseException) -> bool:
    """Of a failure to connect: the server is up, and may well let clients in."""
    gone = isinstance(failure, asyncpg.PostgresConnectionError | asyncpg.OperatorInterventionError)
    return isinstance(failure, asyncpg.PostgresError | NoPasswordError) and not gone


def suitability(target: str, standby: bool, read_only: bool) -> int:
    """How well a server meets `target_session_attrs`: 0 for not at all, and more for better."""
    ideal = {
        "primary": not standby,
        "read-write": not read_only,
        "standby": standby,
        "prefer-standby": standby,
        "read-only": read_only,
    }
    return _IDEAL if ideal.get(target, True) else int(target == "prefer-standby")


async def connect(
    url: str, application_name: str, *, any_role: bool = False, pause: _Pause = nullcontext
) -> asyncpg.Connection:
    """Connect as the control role, to the first host that suits. Raises one of FAILURES.

    A call that outlasts COMMAND_TIMEOUT raises TimeoutError; pass `timeout=` for longer work.
    Drop a connection that timed out with `terminate()`, because `close()` waits for the server.
    The password is looked up within `pause`, for a caller that times the server.
    """
    try:
        found = await asyncio.to_thread(servers, url)
        target = "" if any_role else found[0]["target_session_attrs"]
        if len(found) == 1:
            target = _OF_ONE_HOST.get(target, target)
        if target == "prefer-standby":
            choices = [(server, wanted) for wanted in ("standby", "") for server in found]
        else:
            choices = [(server, target) for server in found]
        causes, kind = {}, ConnectionError
        for server, wanted in choices:
            try:
                return await _suitable(await _open(server, application_name, pause), wanted)
            except NoPasswordError:
                raise
            except (OSError, asyncpg.CannotConnectNowError) as error:
                causes[place(server)] = network_cause(error)
                kind = UnsuitableError if isinstance(error, UnsuitableError) else kind
            except asyncpg.PostgresError as error:  # callers tell refusals apart by their class
                raise type(error)(refused_login(server, error)) from None
    except (ConfigError, Refusal) as error:
        raise ConnectionError(str(error)) from None
    places = " or ".join(f"{where} ({cause})" for where, cause in causes.items())
    raise kind(
        f"cannot connect to PostgreSQL at {places}. Check that the server is running, and the host,"
        " port and options in the URL"
    )


async def watch_for_shutdowns() -> None:
    """Logs in now and then, since no client may come, and none does to an unused standby."""
    while True:
        await asyncio.sleep(_TRIAL_INTERVAL)
        for server in own_connections.servers():
            with suppress(*FAILURES, ConfigError, Refusal):
                await (await _open(server, "pgwlm ping", nullcontext)).close(timeout=1)


async def _suitable(connection: asyncpg.Connection, target: str) -> asyncpg.Connection:
    try:
        if target and not suitability(target, *(await connection.fetch(ROLE))[0]):
            raise UnsuitableError("it does not meet target_session_attrs")
    except BaseException:
        connection.terminate()
        raise
    return connection


async def _open(server: Options, application_name: str, pause: _Pause) -> asyncpg.Connection:
    try:
        connection = await _log_in(server, application_name, pause)
    except (asyncpg.CannotConnectNowError, Refusal) as error:
        if error.sqlstate == CANNOT_CONNECT_NOW:
            own_connections.drop(place(server))
        raise
    own_connections.note(connection, server)
    return connection


async def _log_in(server: Options, application_name: str, pause: _Pause) -> asyncpg.Connection:
    user = server.get("user") or getpass.getuser()
    server = {"user": user, "dbname": user} | server
    upstream = await asyncio.to_thread(_prepare, server)
    password = await _password(server, upstream, pause)
    # In `options`, since Neon drops a setting that is a startup parameter of its own.
    options = [server.get("options", ""), *(f"-c {name}={to}" for name, to in _SETTINGS.items())]
    settings = {"application_name": application_name, "options": " ".join(options)}

    async def attempt(context: ssl.SSLContext | None) -> asyncpg.Connection:
        name = upstream.address or upstream.host or upstream.default_host()
        _, *others = await look_up(name, timeout)
        # First by name, which Kerberos needs. asyncpg gives up at an address that is silent.
        return await try_each([name, *others], partial(dial, context), timeout)

    async def dial(context: ssl.SSLContext | None, host: str) -> asyncpg.Connection:
        return await asyncpg.connect(
            host=host,
            port=upstream.port,
            user=user,
            password=password,
            database=server["dbname"],
            ssl=context or False,
            direct_tls=upstream.direct_tls,
            target_session_attrs=SessionAttribute.any,
            krbsrvname=server.get("krbsrvname"),
            timeout=timeout,
            command_timeout=COMMAND_TIMEOUT,
            server_settings=settings,
        )

    timeout = upstream.connect_timeout or CONNECT_TIMEOUT
    if verified_login.is_wanted(server):
        async with asyncio.timeout(timeout):
            certificate = await verified_login.verified_certificate(server, upstream, password)
        if certificate is None:
            return await attempt(None)
        return await attempt(_identify(pinned_context(upstream.host, certificate), server))
    first, *second = (upstream.context if tls else None for tls in upstream.attempts)
    try:
        return await attempt(first)
    except (ConnectionRefusedError, asyncpg.InvalidPasswordError):
        raise
    except (ConnectionError, ssl.SSLError, asyncpg.InvalidAuthorizationSpecificationError) as error:
        if not second:
            raise
        try:
            return await attempt(second[0])
        except ConnectionError:  # the server has no TLS, which says less than the first error
            raise error from None


async def _password(server: Options, upstream: Upstream, pause: _Pause) -> str:
    try:
        with pause():
            password = await asyncio.to_thread(find_password, server)
    except ConfigError as error:
        try:
            (await upstream.connect(tls=False)).abort()
        except OSError:
            raise error from None
        raise NoPasswordError(str(error)) from None
    if any("\udc80" <= character <= "\udcff" for character in password):
        raise ConfigError("the control role's password must be UTF-8")
    return password


def _prepare(server: Options) -> Upstream:
    """It reads certificates, and so blocks."""
    upstream = Upstream.from_options(server)
    if upstream.context:
        _identify(upstream.context, server)
    return upstream


def _identify(context: ssl.SSLContext, server: Options) -> ssl.SSLContext:
    """Adds the control role's certificate. Clients' connections have contexts of their own."""
    usual = os.path.expanduser("~/.postgresql/postgresql")
    certificate = server.get("sslcert", f"{usual}.crt")
    key = server.get("sslkey", f"{usual}.key" if os.path.exists(f"{usual}.key") else None)
    if server.get("sslcertmode") != "disable" and os.path.exists(certificate):
        try:
            context.load_cert_chain(certificate, key, server.get("sslpassword", ""))
        except OSError as error:
            raise ConfigError(
                f"cannot load sslcert {certificate}: {error}. Check sslkey and sslpassword"
            ) from None
    return context
