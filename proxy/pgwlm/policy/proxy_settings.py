"""Reads the proxy's own settings: a flag beats a variable, which beats the file."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from ipaddress import ip_network
from pathlib import Path
from typing import Any, Final
from urllib.parse import urlsplit
from zoneinfo import available_timezones

from pgwlm.policy import values
from pgwlm.policy.errors import ConfigError, quoted, unknown
from pgwlm.policy.settings import Address, Network, Settings
from pgwlm.policy.table import Keys, Table
from pgwlm.policy.url import check_url, format_url, parse_url

VARIABLE_PREFIX: Final = "PGWLM_"
CONFIG_VARIABLE: Final = "PGWLM_CONFIG"

_ADDRESS: Final = re.compile(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):)?([0-9]{1,5})")
_URL_START: Final = re.compile(r"postgres(?:ql)?://")
# A URL may hold commas of its own, so only one that is followed by another URL separates.
_BETWEEN_URLS: Final = re.compile(rf"[,\s](?={_URL_START.pattern})")


def _address(value: object) -> Address:
    match = _ADDRESS.fullmatch(str(value).strip())
    if match is None or int(match[3]) > 65535:
        raise ValueError(
            f'expected HOST:PORT, such as "127.0.0.1:5439" or "[::1]:5439", not {quoted(value)}'
        )
    return Address(match[1] or match[2] or "127.0.0.1", int(match[3]))


def _networks(value: object) -> tuple[Network, ...]:
    words = " ".join(values.names(value)).replace(",", " ").split()
    return tuple(map(_network, words))


def _network(word: str) -> Network:
    try:
        network = ip_network(word, strict=False)
    except ValueError:
        raise ValueError(f'expected a network such as "10.0.0.0/8", not {quoted(word)}') from None
    if network.network_address != ip_network(word.partition("/")[0]).network_address:
        raise ValueError(f'{word} has host bits set; write "{network}", or the address alone')
    return network


def _secret(value: object) -> str:
    try:
        return values.text(value)
    except ValueError:
        raise ValueError("expected one line of printable text") from None


def _url(value: object) -> str:
    if not _URL_START.match(url := _secret(value)):
        raise ValueError("expected a URL such as postgresql://role@host:5432/database")
    try:
        check_url(url)
    except ConfigError as problem:
        raise ValueError(str(problem)) from None
    return url


def _urls(value: object) -> tuple[str, ...]:
    return tuple(
        _url(url.rstrip(", "))
        for item in values.items(value)
        for url in _BETWEEN_URLS.split(_secret(item))
    )


def _webhook(value: object) -> str:
    url = _secret(value)
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise ValueError("expected a URL that begins with https:// or http://")


def _timezone(value: object) -> str:
    zones = {name.lower(): name for name in available_timezones()}
    if (name := zones.get(values.text(value).lower())) is None:
        raise ValueError(unknown("time zone", value, zones.values()))
    return name


def _path(value: object) -> Path:
    return Path(os.path.expanduser(values.text(value)))


SETTING_KEYS: Final[Keys] = {
    "upstream": _url,
    "password_file": _path,
    "password_command": _secret,
    "listen": _address,
    "http": _address,
    "http_token": _secret,
    "tls_cert": _path,
    "tls_key": _path,
    "allow_from": _networks,
    "allow_superuser_from": _networks,
    "allow_passwordless_from": _networks,
    "allow_plaintext_from": _networks,
    "proxy_protocol_from": _networks,
    "login_timeout": values.at_least(values.seconds, "10ms"),
    "max_connections": values.or_unlimited(values.whole(1), None),
    "reserved_connections": values.whole(0),
    "pool_mode": values.choice("pool mode", "auto", "transaction", "session"),
    "pool_size": values.whole(1),
    "memory": values.large_size,
    "cores": values.whole(1),
    "observe": values.boolean,
    "cpu_priority": values.boolean,
    "memory_guard": values.boolean,
    "relieve_after": values.seconds,
    "sample_interval": values.at_least(values.seconds, "10ms"),
    "wait_notice_after": values.seconds,
    "cancel_grace": values.at_least(values.seconds, "10ms"),
    "drain_timeout": values.seconds,
    "restart_timeout": values.seconds,
    "history_days": values.at_least(values.days, "1s"),
    "history_text": values.choice("history text", "normalized", "full", "none"),
    "webhook": _webhook,
    "timezone": _timezone,
    "fleet": values.label(64),
    "replica": _urls,
    "cache_memory": values.size,
    "log_format": values.choice("log format", "text", "json"),
    "log_level": values.choice("log level", "debug", "info", "warning", "error"),
}


def settings_in_file(top: Table, directory: Path) -> dict[str, Any]:
    """A relative path is relative to the file, wherever the proxy is started."""
    return {
        key: directory / value if isinstance(value, Path) else value
        for key, value in top.read(SETTING_KEYS).items()
    }


def merge_settings(
    in_file: Mapping[str, Any], flags: Mapping[str, object], environ: Mapping[str, str]
) -> Settings:
    given = dict(in_file)
    for key, read in SETTING_KEYS.items():
        if source := overriding(key, flags, environ):
            try:
                given[key] = read(source[1])
            except ValueError as problem:
                raise ConfigError(f"{source[0]}: {problem}") from None
    if "upstream" in given:
        given["upstream"] = _with_password_source(given["upstream"], given)
    return Settings(**given)


def _with_password_source(url: str, given: Mapping[str, Any]) -> str:
    """So that every connection made from the URL finds it. No URL that a user gives may hold it."""
    source = {key: str(given[key]) for key in ("password_file", "password_command") if key in given}
    if len(source) > 1:
        raise ConfigError("give password_file or password_command, but not both")
    options = parse_url(url)
    return format_url(options | source) if source and "password" not in options else url


def overriding(
    key: str, flags: Mapping[str, object], environ: Mapping[str, str]
) -> tuple[str, object] | None:
    """The flag or variable that sets this key, with its value."""
    variable = VARIABLE_PREFIX + key.upper()
    sources = (("--" + key.replace("_", "-"), flags.get(key)), (variable, environ.get(variable)))
    return next((each for each in sources if each[1] not in (None, "", [], ())), None)


def misspelt_variables(environ: Mapping[str, str]) -> list[str]:
    """Only near misses: Kubernetes sets PGWLM_PORT and the like for a service of this name."""
    warnings = []
    for variable in environ:
        key = variable.removeprefix(VARIABLE_PREFIX).lower()
        if variable.startswith(VARIABLE_PREFIX) and key not in SETTING_KEYS:
            for meant in get_close_matches(key, SETTING_KEYS, n=1, cutoff=0.85):
                warnings.append(
                    f"{variable} is not a setting; did you mean {VARIABLE_PREFIX}{meant.upper()}?"
                )
    return warnings
