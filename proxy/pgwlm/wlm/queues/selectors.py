"""Whether one of a queue's selectors takes a connection, and a statement."""

import re
from typing import Final, NamedTuple

from pgwlm.policy.model import Selector
from pgwlm.policy.patterns import text_matcher
from pgwlm.sql.statement import Statement

MAX_MATCHED_TEXT: Final = 4096  # how much of a statement `statement_text` sees


class Names:
    """The names in a selector."""

    def __init__(self, names: tuple[str, ...], wild_card: bool) -> None:
        self._exact = frozenset(names)
        self._patterns = [re.compile(_glob(name), re.I | re.S) for name in names if wild_card]

    def accepts(self, name: str) -> bool:
        return name in self._exact or any(pattern.fullmatch(name) for pattern in self._patterns)

    def first_of(self, names: frozenset[str]) -> str | None:
        found = [n for n in names if self.accepts(n)] if self._patterns else self._exact & names
        return min(found) if found else None


def _glob(name: str) -> str:
    first, *rest = [".".join([re.escape(run) for run in p.split("?")]) for p in name.split("*")]
    if not rest:
        return first
    # Atomic groups, so that a client's long label can't make the match backtrack.
    return first + "".join([f"(?>.*?{part})" for part in rest[:-1]]) + ".*" + rest[-1]


class Identity(NamedTuple):
    """What routing knows of a connection."""

    roles: frozenset[str]  # the login's own name included
    superuser: bool = False
    database: str = ""
    application_name: str = ""
    query_group: str = ""
    service_class: str = ""


def with_settings(who: Identity, settings: dict[str, str]) -> Identity:
    """Labels are cut short, as routes are remembered by identity."""
    label = settings.get("query_group", who.query_group)[:MAX_MATCHED_TEXT]
    chosen = settings.get("serviceclass", who.service_class)[:MAX_MATCHED_TEXT]
    return Identity(who.roles, who.superuser, who.database, who.application_name, label, chosen)


class Matcher:
    def __init__(self, selector: Selector) -> None:
        wild = selector.wild_card
        self.selector = selector
        self.by_role = bool(selector.user_group or selector.user_role)
        self.by_statement = bool(
            selector.statement_kind
            or selector.statement_text
            or selector.tags
            or selector.fingerprint
        )
        self._fingerprints = {int(each) for each in selector.fingerprint}
        self._conditions = [
            (key, Names(names, wild))
            for key, names in (
                ("user_group", selector.user_group),
                ("user_role", selector.user_role),
                ("query_group", selector.query_group),
                ("database", selector.database),
                ("application_name", selector.application_name),
            )
            if names
        ]
        self._tags = [(key, Names(names, wild)) for key, names in selector.tags.items()]
        pattern = selector.statement_text
        self._text = text_matcher(pattern) if pattern else None

    def reason_for(self, who: Identity) -> str | None:
        """The conditions, in words, if those on the connection hold."""
        offered = {
            "query_group": who.query_group,
            "database": who.database,
            "application_name": who.application_name,
        }
        reasons: list[str] = []
        for key, names in self._conditions:
            value = offered.get(key)
            if value == "":
                return None
            found = names.first_of(who.roles if value is None else frozenset([value]))
            if found is None:
                return None
            reasons.append(f'{key} "{found}"')
        if self.selector.statement_kind:
            reasons.append("statement_kind " + " or ".join(self.selector.statement_kind))
        if self._fingerprints:
            reasons.append("fingerprint")
        if self._text is not None:
            reasons.append("statement_text")
        reasons.extend([f'tag "{key}"' for key, _ in self._tags])
        return " and ".join(reasons)

    def accepts(self, statement: Statement, text: bytes, encoding: str) -> bool:
        kinds = self.selector.statement_kind
        if kinds and statement.kind not in kinds:
            return False
        if self._fingerprints and statement.fingerprint not in self._fingerprints:
            return False
        for key, names in self._tags:
            value = statement.tags.get(key)
            if value is None or not names.accepts(value):
                return False
        if self._text is None:
            return True
        return self._text(text[:MAX_MATCHED_TEXT].decode(encoding, "replace"))
