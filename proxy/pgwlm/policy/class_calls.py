"""Turns Ocient's statements on service classes into calls of a procedure in schema wlm.

The call runs as the client, so privileges and transactions are the server's. What only the proxy
can judge goes along in it, to be raised there: after the check of privileges, and in its turn.
"""

import json
from typing import Any, Final

from pgwlm.policy.errors import ConfigError, unknown
from pgwlm.policy.model import Policy
from pgwlm.policy.queues import MAX_QUEUES
from pgwlm.policy.stored import CLASS_KEYS, Stored, with_class
from pgwlm.sql.ocient_ddl import PROCEDURE, Definition, read_definitions
from pgwlm.sql.quoting import literal
from pgwlm.sql.system_names import SCHEMA

# Whether one of a pair is valid depends on the other.
_PAIRS: Final = (
    {"min_priority", "max_priority"},
    {"statement_text", "statement_text_matcher_type"},
)


class ClassCalls:
    """Is given a client's texts in order, since each is judged by what those before it leave."""

    def __init__(self, file_policy: Policy, classes: Stored, fleet: str) -> None:
        self._policy = file_policy
        self._in_file = {queue.name.lower() for queue in file_policy.queues}
        self._settings = {key: value.get("settings") for key, value in classes.items()}
        self._fleet = fleet

    def rewrite(self, text: bytes, dialect: int, encoding: str) -> bytes:
        pieces, done = [], 0
        for each in read_definitions(text, dialect, encoding):
            commands = json.dumps([self._command(each, name) for name in each.names or [""]])
            call = f"CALL {SCHEMA}.{PROCEDURE}({literal(self._fleet)}, {literal(commands)})"
            pieces += [text[done : each.start], call.encode(encoding, "replace")]
            done = each.end
        return b"".join([*pieces, text[done:]])

    def _command(self, typed: Definition, name: str) -> dict[str, Any]:
        if typed.error:
            return {"sqlstate": "42601", "error": typed.error}
        name, new_name = name.strip(), typed.new_name.strip()
        key, verb = name.lower(), typed.verb
        only_in_file = key in self._in_file and key not in self._settings
        if only_in_file and verb not in ("attach", "detach"):
            problem = f'"{name}" is a queue of pgwlm\'s configuration file'
            if verb == "create" and typed.tolerant:
                return {"warnings": [f"{problem}, skipping"]}
            fix = "choose another name" if verb == "create" else "change it there, and reload"
            return {
                "sqlstate": "42710" if verb == "create" else "55000",
                "error": f"{problem}; {fix}",
            }
        try:
            warnings = self._judge(typed, name, new_name)
        except ConfigError as error:
            return {"sqlstate": "22023", "error": str(error)}
        return {
            "verb": verb,
            "name": name,
            "key": _target(key),
            "new_name": new_name,
            "new_key": _target(new_name.lower()),
            "role": typed.group,
            "role_key": _target(typed.group),
            "settings": typed.settings,
            "assumed": self._assumed(typed, key),
            "tolerant": typed.tolerant,
            "forced": typed.forced,
            "in_file": key in self._in_file,
            "warnings": warnings,
        }

    def _assumed(self, typed: Definition, key: str) -> dict[str, object]:
        """Stored settings that an ALTER was judged by. They may change before the call runs."""
        known, given = self._settings.get(key), typed.settings.keys()
        others = [name for pair in _PAIRS if pair & given for name in pair - given]
        return {name: known.get(name) if isinstance(known, dict) else None for name in others}

    def _judge(self, typed: Definition, name: str, new_name: str) -> list[str]:
        """Whether the class exists is left to the server, which knows best."""
        known, key = self._settings, name.lower()
        before = known.get(key)
        for setting in typed.settings.keys() - CLASS_KEYS:
            raise ConfigError(unknown("setting", setting, CLASS_KEYS))
        if typed.verb == "create":
            if key not in known and len(known) + len(self._in_file) >= MAX_QUEUES:
                raise ConfigError(f"there are {MAX_QUEUES} queues already; drop a class first")
            if typed.forced or key not in known:
                known[key] = typed.settings
            return self._warnings(name, typed.settings)
        if typed.verb == "alter" and isinstance(before, dict):
            known[key] = before | typed.settings
            return self._warnings(name, known[key])
        if typed.verb == "alter":
            return self._warnings(name, typed.settings)
        if typed.verb == "rename":
            if key in known:
                known[new_name.lower()] = known.pop(key)
            return self._warnings(new_name, {})
        if typed.verb == "drop":
            known.pop(key, None)
        return [
            f'queue "{queue.name}" of the file selects this group too, and comes first'
            for queue in self._policy.queues
            if typed.verb == "attach" and queue.name.lower() != key
            if any(typed.group in each.user_group + each.user_role for each in queue.selectors)
        ]

    def _warnings(self, name: str, settings: object) -> list[str]:
        warnings = with_class(self._policy, name, settings).warnings
        return [each for each in warnings if each not in self._policy.warnings]


def _target(name: str) -> str:
    """As table wlm.changes spells one."""
    return json.dumps(name)[1:-1]
