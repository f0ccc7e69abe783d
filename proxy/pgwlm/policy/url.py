"""PostgreSQL's connection URLs, read as libpq reads them. No error quotes a password."""

import os
import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Final
from urllib.parse import quote, unquote

from pgwlm.policy.errors import ConfigError, unknown

Options = dict[str, str]

# Each of libpq's options that has a variable.
_VARIABLES: Final = {
    "host": "PGHOST",
    "hostaddr": "PGHOSTADDR",
    "port": "PGPORT",
    "dbname": "PGDATABASE",
    "user": "PGUSER",
    "password": "PGPASSWORD",
    "passfile": "PGPASSFILE",
    "service": "PGSERVICE",
    "options": "PGOPTIONS",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "target_session_attrs": "PGTARGETSESSIONATTRS",
    "channel_binding": "PGCHANNELBINDING",
    "require_auth": "PGREQUIREAUTH",
    "sslmode": "PGSSLMODE",
    "sslnegotiation": "PGSSLNEGOTIATION",
    "sslcert": "PGSSLCERT",
    "sslkey": "PGSSLKEY",
    "sslcertmode": "PGSSLCERTMODE",
    "sslrootcert": "PGSSLROOTCERT",
    "sslcrl": "PGSSLCRL",
    "sslcrldir": "PGSSLCRLDIR",
    "ssl_min_protocol_version": "PGSSLMINPROTOCOLVERSION",
    "ssl_max_protocol_version": "PGSSLMAXPROTOCOLVERSION",
    "gssencmode": "PGGSSENCMODE",
    "krbsrvname": "PGKRBSRVNAME",
    "requirepeer": "PGREQUIREPEER",
}
SOCKET_OPTIONS: Final = (
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    "tcp_user_timeout",
)
_WITHOUT_EFFECT: Final = (
    *("application_name", "fallback_application_name", "client_encoding", "sslcompression"),
    *("gsslib", "gssdelegation", "max_protocol_version", "sslkeylogfile"),
)
# The values that pgwlm can honour. It refuses the others, since most ask for a safeguard.
_CHOICES: Final[Mapping[str, tuple[str, ...]]] = {
    "target_session_attrs": (
        *("any", "primary", "read-write"),
        *("standby", "read-only", "prefer-standby"),
    ),
    "channel_binding": ("disable", "prefer", "require"),
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "sslnegotiation": ("postgres", "direct"),
    "sslcertmode": ("disable", "allow"),
    "sslsni": ("1",),
    "ssl_min_protocol_version": ("tlsv1", "tlsv1.1", "tlsv1.2", "tlsv1.3"),
    "ssl_max_protocol_version": ("tlsv1.2", "tlsv1.3"),
    "gssencmode": ("disable", "prefer"),
    "load_balance_hosts": ("disable",),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "off", "no"),
    **dict.fromkeys(("requirepeer", "scram_client_key", "scram_server_key"), ()),
    **dict.fromkeys(("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), ()),
}
LIBPQ_OPTIONS: Final = frozenset(
    [*_VARIABLES, *SOCKET_OPTIONS, *_WITHOUT_EFFECT, *_CHOICES, "sslpassword"]
)
AUTH_METHODS: Final = ("password", "md5", "gss", "sspi", "scram-sha-256", "oauth", "none")
_ALIASES: Final = {
    "ssl=true": "sslmode=require",
    "requiressl=1": "sslmode=require",
    "requiressl=0": "sslmode=prefer",
}

_URL: Final = re.compile(r"postgres(?:ql)?://(?:([^@/?]*)@)?([^@/?]*)(?:/([^?]*))?(?:\?(.*))?")
_PLACE: Final = re.compile(r"(?:\[([^\]]+)\]|([^\[\]:]*))(?::([0-9]*))?")
_MALFORMED: Final = (
    "must be a URL such as postgresql://role@host:5432/database, with a numeric port and "
    "name=value options; percent-encode any / ? or @ in its password"
)


def parse_url(url: str) -> Options:
    """What the URL itself says. Several hosts or ports are joined by commas."""
    match = _URL.fullmatch(url)
    places = [_PLACE.fullmatch(each) for each in match[2].split(",")] if match else []
    if match is None or None in places:
        raise ConfigError(_MALFORMED)
    user, _, password = (match[1] or "").partition(":")
    found = {
        "user": user,
        "password": password,
        "host": ",".join(place[1] or place[2] for place in places if place),
        "port": ",".join(place[3] or "" for place in places if place),
        "dbname": match[3] or "",
    }
    options = {name: value for name, value in found.items() if value.strip(",")}
    for pair in filter(None, (match[4] or "").split("&")):
        name, equals, value = _ALIASES.get(pair, pair).partition("=")
        if not (equals and name.isidentifier()):
            raise ConfigError(_MALFORMED)
        options[name] = value
    return {name: unquote(value, errors="surrogateescape") for name, value in options.items()}


def format_url(options: Mapping[str, str]) -> str:
    quoted = {name: quote(value, "", errors="surrogateescape") for name, value in options.items()}
    database = quoted.pop("dbname", "")
    return f"postgresql:///{database}?" + "&".join(f"{k}={v}" for k, v in quoted.items())


def check_url(url: str) -> None:
    """Finds what is wrong with the URL wherever it is used."""
    options = parse_url(url)
    for name in options.keys() - LIBPQ_OPTIONS:
        # With an @ after the ?, this may be part of a password.
        in_password = "@" in url.partition("?")[2]
        raise ConfigError(_MALFORMED if in_password else unknown("option", name, LIBPQ_OPTIONS))
    _checked(options)


def servers(url: str, environ: Mapping[str, str] = os.environ) -> list[Options]:
    """Each host's options: the URL's, then its service's, then the PG* variables."""
    own = parse_url(url)
    options = {name: environ[key] for name, key in _VARIABLES.items() if key in environ}
    if service := (options | own).get("service"):
        options |= _service(service, environ)
    options = _checked({name: value for name, value in (options | own).items() if value})
    lists = {name: options.get(name, "").split(",") for name in ("host", "hostaddr", "port")}
    count = max(len(lists["host"]), len(lists["hostaddr"]))
    for name, items in lists.items():
        if len(items) == 1 and (name == "port" or name not in options):
            items *= count
        elif len(items) != count:
            raise ConfigError(f"{name} needs one value for each of the {count} hosts")
    # With libpq's "any", pgwlm would settle on a standby whenever the primary restarted.
    options.setdefault("target_session_attrs", "primary" if count > 1 else "")
    return [
        options | {"host": host or address, "hostaddr": address, "port": port or "5432"}
        for host, address, port in zip(*lists.values(), strict=True)
    ]


def narrowed(url: str, server: Options) -> str:
    """The URL for one of its `servers`. The rest is left to be looked up again."""
    kept = ("host", "hostaddr", "port", "target_session_attrs")
    return format_url(parse_url(url) | {name: server[name] for name in kept})


def place(server: Options) -> str:
    """Names a host in messages, and tells it from the others. Several may share a name."""
    address = server["hostaddr"]
    return netloc(server) + (f" ({address})" if address not in ("", server["host"]) else "")


def netloc(server: Options) -> str:
    host = server["host"] or "localhost"
    return f"[{host}]:{server['port']}" if ":" in host else f"{host}:{server['port']}"


def _checked(options: Options) -> Options:
    """With keywords in lower case."""
    options = {name: text.lower() if name in _CHOICES else text for name, text in options.items()}
    for name, choices in _CHOICES.items():
        if options.get(name) and options[name] not in choices:
            fix = f"use {' or '.join(choices)}" if choices else "leave it out"
            raise ConfigError(f"this {name} is not supported; {fix}")
    for port in filter(None, options.get("port", "").split(",")):
        if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
            raise ConfigError("the port must be a number from 1 to 65535")
    for name in ("connect_timeout", *SOCKET_OPTIONS):
        if not re.fullmatch(r"(-?[0-9]{1,9})?", options.get(name, "")):
            raise ConfigError(f"{name} must be a whole number")
    if methods := options.get("require_auth"):
        mark = "!" if methods.startswith("!") else ""
        if not set(methods.split(",")) <= {mark + method for method in AUTH_METHODS}:
            raise ConfigError(
                f"require_auth takes a list of {', '.join(AUTH_METHODS)}, with ! before all or none"
            )
    return options


def _service(name: str, environ: Mapping[str, str]) -> Options:
    paths = [environ.get("PGSERVICEFILE") or os.path.expanduser("~/.pg_service.conf")]
    if directory := environ.get("PGSYSCONFDIR"):
        paths.append(os.path.join(directory, "pg_service.conf"))
    for path in paths:
        try:
            text = Path(path).read_text("utf-8-sig")
        except OSError:
            continue
        except UnicodeError:
            raise ConfigError(f"{path} must be saved as UTF-8") from None
        lines = [line.strip() for line in text.splitlines()]
        if f"[{name}]" in lines:
            return _service_options(path, lines[lines.index(f"[{name}]") + 1 :])
    raise ConfigError(f"service {name!r} is not in {' or '.join(paths)}")


def _service_options(path: str, lines: list[str]) -> Options:
    """As in libpq, and unlike in an INI file, the first of two values counts."""
    options: Options = {}
    for line in takewhile(lambda line: not line.startswith("["), lines):
        if line and not line.startswith(("#", ";")):
            option, equals, value = line.partition("=")
            if not equals:
                raise ConfigError(f"{path} must hold [service] and name=value lines")
            options.setdefault(option.strip().lower(), value.strip())
    for option in options.keys() - LIBPQ_OPTIONS:
        raise ConfigError(f"{path}: {unknown('option', option, LIBPQ_OPTIONS)}")
    return options
