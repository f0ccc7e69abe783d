"""Reads what sends a statement to a queue."""

from typing import Any, Final

from pgwlm.policy import values
from pgwlm.policy.errors import quoted
from pgwlm.policy.model import Selector
from pgwlm.policy.patterns import from_like, text_matcher
from pgwlm.policy.table import Keys, Table, raw
from pgwlm.sql.statement import KINDS

_BY_NAME: Final = ("user_group", "user_role", "query_group", "database", "application_name")
_read_kind: Final = values.choice("statement kind", *KINDS, "copy")


def _kinds(value: object) -> tuple[str, ...]:
    kinds: list[str] = []
    for kind in map(_read_kind, values.names(value)):
        kinds += ("copy_from", "copy_to") if kind == "copy" else (kind,)
    return tuple(kinds)


def _fingerprints(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(values.fingerprint, values.items(value))))


def _tags(value: object) -> dict[str, tuple[str, ...]]:
    if not isinstance(value, dict):
        raise ValueError(f'expected a table such as {{ tool = "dbt" }}, not {quoted(value)}')
    tags = {values.text(tag).lower(): values.names(wanted) for tag, wanted in value.items()}
    if not all(tags.values()):
        raise ValueError("a tag has no value; give it one, or remove it")
    return tags


def _pattern(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected one pattern as text, not {quoted(value)}")
    return value


_CONDITIONS: Final[Keys] = {
    **dict.fromkeys(_BY_NAME, values.names),
    "statement_kind": _kinds,
    "fingerprint": _fingerprints,
    "statement_text": _pattern,
    "tags": _tags,
}
_MATCHER: Final[Keys] = {
    "statement_text_matcher_type": values.choice("matcher type", "regex", "like")
}
_QUEUE_FLAGS: Final[Keys] = {f"{key}_wild_card": values.boolean for key in (*_BY_NAME, "tags")}

MATCH_KEYS: Final[Keys] = {**_CONDITIONS, **_MATCHER, "wild_card": values.boolean}
SELECTOR_KEYS: Final[Keys] = {**_CONDITIONS, **_MATCHER, **_QUEUE_FLAGS, "match": raw}


def read_selectors(queue: Table) -> tuple[Selector, ...]:
    """One selector for each condition on the queue itself, and one for each `match` table."""
    flags = queue.read(_QUEUE_FLAGS)
    selectors = []
    for key, wanted in _read_conditions(queue).items():
        flag = f"{key}_wild_card"
        selectors.append(_selector(queue, {key: wanted}, flag, flags.get(flag, False)))
    for match in queue.children("match", "match"):
        selectors.append(_read_match(match))
    return tuple(selectors)


def _read_match(match: Table) -> Selector:
    for flag in _QUEUE_FLAGS.keys() & match.content.keys():
        raise match.error(f"{flag}: in a match, write wild_card; it covers all of its names")
    match.allow_only(MATCH_KEYS)
    conditions = _read_conditions(match)
    # Dropping an empty condition would widen the match, not narrow it.
    for key in _CONDITIONS:
        if key in match.content and key not in conditions:
            raise match.error(f"{key} is empty, so nothing could match; fill it or remove it")
    if not conditions:
        raise match.error(f"it has no condition; add one of: {', '.join(_CONDITIONS)}")
    return _selector(match, conditions, "wild_card", match.read(MATCH_KEYS).get("wild_card", False))


def _read_conditions(table: Table) -> dict[str, Any]:
    conditions = {key: wanted for key, wanted in table.read(_CONDITIONS).items() if wanted}
    matcher = table.read(_MATCHER).get("statement_text_matcher_type")
    if "statement_text" in conditions:
        conditions["statement_text"] = _regex(table, conditions["statement_text"], matcher)
    return conditions


def _selector(table: Table, conditions: dict[str, Any], flag: str, wild_card: bool) -> Selector:
    selector = Selector(**conditions, wild_card=wild_card)
    for wanted in (*(getattr(selector, key) for key in _BY_NAME), *selector.tags.values()):
        for name in wanted:
            if not wild_card and ("*" in name or "?" in name):
                table.warn(f"{quoted(name)} is matched literally; set {flag} to make it a pattern")
    return selector


def _regex(table: Table, pattern: str, matcher: str | None) -> str:
    if matcher == "like":
        pattern = from_like(pattern)
    elif matcher is None and "%" in (pattern[0], pattern[-1]):
        table.warn(
            "statement_text is read as a regular expression, where % is literal; "
            'set statement_text_matcher_type = "LIKE" if it is a LIKE pattern'
        )
    try:
        text_matcher(pattern)
    except ValueError as problem:
        raise table.error(
            f"statement_text: not a regular expression in RE2 syntax: {problem}. RE2 has no "
            "lookahead, lookbehind or backreference; to leave some text out, select it in an "
            "earlier queue"
        ) from None
    return pattern
