"""Reads the PostgreSQL settings that a queue applies to its statements."""

import re
from collections.abc import Mapping
from typing import Final

from pgwlm.policy import values
from pgwlm.policy.errors import quoted
from pgwlm.sql.statement import WLM_SETTINGS

TEMP_FILE_LIMIT: Final = "temp_file_limit"
_NAME: Final = re.compile(r"[a-z_][a-z0-9_]*(\.[a-z_][a-z0-9_]*)*")

# A statement must mean and return the same in whichever queue it lands.
_REFUSED: Final = {
    "who the client is or what it may do": (
        "role session_authorization application_name row_security session_replication_role "
        "lo_compat_privileges"
    ),
    "how a statement is read": (
        "search_path standard_conforming_strings backslash_quote array_nulls "
        "transform_null_equals xmloption default_text_search_config timezone_abbreviations"
    ),
    "what the client receives": (
        "client_encoding datestyle intervalstyle timezone extra_float_digits bytea_output "
        "xmlbinary lc_messages lc_monetary lc_numeric lc_time quote_all_identifiers "
        "gin_fuzzy_search_limit seed"
    ),
    "the client's transaction": (
        "transaction_isolation transaction_read_only transaction_deferrable "
        "default_transaction_isolation default_transaction_read_only "
        "default_transaction_deferrable"
    ),
    "the client's own WLM settings": " ".join([*WLM_SETTINGS, *WLM_SETTINGS.values()]),
}
_CHANGED_BY: Final = {name: what for what, names in _REFUSED.items() for name in names.split()}


def read_server_settings(table: object) -> dict[str, str]:
    if not isinstance(table, dict):
        raise ValueError(f'expected a table such as {{ jit = "off" }}, not {quoted(table)}')
    settings = {}
    for key, value in table.items():
        # TOML reads an unquoted `extension.setting` as a table within the table.
        for suffix, inner in value.items() if isinstance(value, dict) else [("", value)]:
            name = _name(f"{key}.{suffix}" if suffix else key)
            settings[name] = _value(name, inner)
    temp_file_megabytes(settings)
    return settings


def temp_file_megabytes(settings: Mapping[str, str]) -> float | None:
    """None for no limit. As in PostgreSQL, that is -1, and a bare number is kilobytes."""
    text = settings.get(TEMP_FILE_LIMIT, "-1")
    amount, unit = values.split_unit(text)
    try:
        return None if amount == -1 else values.megabytes(text if unit else f"{text}kB")
    except ValueError:
        expected = 'expected a size such as "2GB", or -1 for no limit'
        raise ValueError(f"{TEMP_FILE_LIMIT}: {expected}, not {quoted(text)}") from None


def _name(written: str) -> str:
    name = written.strip().lower()
    if not _NAME.fullmatch(name):
        raise ValueError(f"{quoted(written)} is not the name of a PostgreSQL setting")
    if name in _CHANGED_BY:
        raise ValueError(
            f"a queue may not set {name}, which would change {_CHANGED_BY[name]}; "
            "use ALTER ROLE ... SET"
        )
    return name


def _value(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    try:
        return str(value) if isinstance(value, float) or value == "" else values.text(value)
    except ValueError as problem:
        raise ValueError(f"{name}: {problem}") from None
