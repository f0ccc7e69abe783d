"""A policy in the making, and its TOML. Users' names go only into strings, never into comments."""

import json
import textwrap
import tomllib
from typing import Final, NamedTuple

from pgwlm.policy.model import Policy
from pgwlm.policy.queues import read_queues
from pgwlm.policy.table import Table
from pgwlm.wlm.tuning.classes import Term

_COMMENT_WIDTH: Final = 96


class RuleDraft(NamedTuple):
    name: str
    why: str
    predicate: str
    action: str
    hop_to: str = ""
    observe: bool = False


class QueueDraft:
    def __init__(self, name: str, terms: list[Term], slots: int) -> None:
        self.name = name
        self.terms = terms
        self.slots = slots
        self.rules: list[RuleDraft] = []
        self.about: list[str] = []
        self.about_slots: list[str] = []


def as_toml(queues: list[QueueDraft]) -> str:
    lines = ["# A read that is predicted to be quick need not wait behind a full queue."]
    lines.append("short_query_queue = true")
    for queue in queues:
        lines += ["", *comment(queue.about), "[[queue]]", f"name = {_string(queue.name)}"]
        names: dict[str, list[str]] = {}
        matches: list[Term] = []
        for term in queue.terms:
            key, name = term[0]
            if len(term) == 1 and not key.startswith("tags."):
                names.setdefault(key, []).append(_string(name))
            else:
                matches.append(term)
        lines += [f"{key} = [{', '.join(listed)}]" for key, listed in names.items()]
        lines += [*comment(queue.about_slots), f"query_concurrency = {queue.slots}"]
        for term in matches:
            lines += ["", "[[queue.match]]", *[f"{key} = [{_string(name)}]" for key, name in term]]
        for rule in queue.rules:
            lines += _rule(rule)
    return "\n".join(lines) + "\n"


def as_policy(queues: list[QueueDraft]) -> Policy:
    """By way of the text, so that what is simulated is what the file says."""
    top = Table(tomllib.loads(as_toml(queues)), "", [])
    read, default, _ = read_queues(top, list(top.children("queue", "queue", "name")), None, None)
    return Policy(tuple(read), default, short_query_queue=True)


def comment(paragraphs: list[str]) -> list[str]:
    return [f"# {line}" for text in paragraphs for line in textwrap.wrap(text, _COMMENT_WIDTH)]


def _rule(rule: RuleDraft) -> list[str]:
    lines = ["", *comment([rule.why]), "[[queue.rules]]", f"rule_name = {_string(rule.name)}"]
    lines += [f"predicate = [{_string(rule.predicate)}]", f"action = {_string(rule.action)}"]
    if rule.hop_to:
        lines.append(f"hop_to = {_string(rule.hop_to)}")
    if rule.observe:
        lines.append("observe = true  # too little history to cancel by: remove this to enforce it")
    return lines


def _string(text: str) -> str:
    """JSON's escapes are TOML's too."""
    return json.dumps(text, ensure_ascii=False)
