"""Which queue a statement goes to, and why.

Whatever depends only on the connection is worked out once, as `Routes`. Selectors on the
statement itself are all that is left to test per query.
"""

import re
from dataclasses import replace
from typing import Final

from pgwlm.policy.model import Policy, Queue, Selector
from pgwlm.policy.patterns import text_matcher
from pgwlm.policy.service_class import LIMIT_METRICS
from pgwlm.sql.statement import Statement
from pgwlm.wlm.client_settings import is_usable_tag
from pgwlm.wlm.rules import RuleSet

SUPERUSER_QUEUE: Final = "superuser"
MAX_MATCHED_TEXT: Final = 4096  # how much of a statement `statement_text` sees
MAX_REMEMBERED: Final = 4096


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


class Identity:
    """What routing knows of a connection."""

    def __init__(
        self,
        roles: frozenset[str],
        superuser: bool = False,
        database: str = "",
        application_name: str = "",
        query_group: str = "",
        service_class: str = "",
    ) -> None:
        self.roles = roles  # the login's own name included
        self.superuser = superuser
        self.database = database
        self.application_name = application_name
        self.query_group = query_group
        self.service_class = service_class

    def tagged(self, tags: dict[str, str]) -> "Identity":
        return Identity(
            self.roles,
            self.superuser,
            self.database,
            self.application_name,
            tags.get("query_group", self.query_group),
            tags.get("serviceclass", self.service_class),
        )


class Matcher:
    def __init__(self, selector: Selector) -> None:
        wild = selector.wild_card
        self.selector = selector
        self.by_role = bool(selector.user_group or selector.user_role)
        self.by_statement = bool(
            selector.statement_kind or selector.statement_text or selector.tags
        )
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
        if self._text is not None:
            reasons.append("statement_text")
        reasons.extend([f'tag "{key}"' for key, _ in self._tags])
        return " and ".join(reasons)

    def accepts(self, statement: Statement, text: bytes, encoding: str) -> bool:
        kinds = self.selector.statement_kind
        if kinds and statement.kind not in kinds:
            return False
        for key, names in self._tags:
            value = statement.tags.get(key)
            if value is None or not names.accepts(value):
                return False
        if self._text is None:
            return True
        return self._text(text[:MAX_MATCHED_TEXT].decode(encoding, "replace"))


class Route:
    def __init__(self, queue_name: str, reason: str, matcher: Matcher | None = None) -> None:
        self.queue_name = queue_name
        self.reason = reason
        self.by_role = matcher is not None and matcher.by_role and not matcher.by_statement
        self.matcher = matcher if matcher is not None and matcher.by_statement else None
        self.rules: RuleSet | None = None  # in place of the queue's own, under `loosest_limits`
        self.routes: Routes | None = None


class Routes:
    """The queues open to one identity, in the policy's order."""

    def __init__(self, candidates: list[Route], fallback: Route, problem: str = "") -> None:
        self.candidates = candidates
        self.fallback = fallback
        self.problem = problem  # why its statements must be refused, if they must
        for route in [*candidates, fallback]:
            route.routes = self

    def pick(self, statement: Statement, text: bytes, encoding: str = "utf-8") -> Route:
        for route in self.candidates:
            if route.matcher is None or route.matcher.accepts(statement, text, encoding):
                return route
        return self.fallback

    def matching(self, statement: Statement, text: bytes, encoding: str = "utf-8") -> list[Route]:
        """Every queue that selects the statement. The default queue selects nothing."""
        return [
            route
            for route in self.candidates
            if route.matcher is None or route.matcher.accepts(statement, text, encoding)
        ]


class Router:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._queues = [
            (queue, Names(queue.restrict_to, True), [Matcher(each) for each in queue.selectors])
            for queue in policy.queues
        ]
        self._remembered: dict[tuple[object, ...], Routes] = {}

    def route(self, who: Identity, statement: Statement, text: bytes) -> Route:
        return self.routes(who).pick(statement, text)

    def usable_tags(self, who: Identity, tags: dict[str, str]) -> dict[str, str]:
        """The tags that stand for WLM settings, but for those that would fail the statement."""
        usable = {name: text for name, text in tags.items() if is_usable_tag(name, text)}
        for name in ("serviceclass", "query_group"):
            if name in usable and self.routes(who.tagged(usable)).problem:
                del usable[name]
        return usable

    def routes(self, who: Identity) -> Routes:
        key = (
            who.roles,
            who.superuser,
            who.database,
            who.application_name,
            who.query_group[:MAX_MATCHED_TEXT],
            who.service_class[:MAX_MATCHED_TEXT],
        )
        routes = self._remembered.get(key)
        if routes is None:
            if len(self._remembered) >= MAX_REMEMBERED:
                self._remembered.clear()
            routes = self._remembered[key] = self._work_out(who)
        return routes

    def _work_out(self, who: Identity) -> Routes:
        if who.superuser and who.query_group == SUPERUSER_QUEUE:
            return Routes([], Route(SUPERUSER_QUEUE, 'a superuser with query_group "superuser"'))
        fallback = Route(self._policy.default_queue, "no other queue matches")
        candidates: list[Route] = []
        choosable = [fallback.queue_name]
        for queue, allowed, matchers in self._queues:
            listed = allowed.first_of(who.roles) is not None
            if listed:
                choosable.append(queue.name)
            for matcher in matchers:
                reason = matcher.reason_for(who)
                if reason is not None and (matcher.by_role or listed or not queue.restrict_to):
                    candidates.append(Route(queue.name, reason, matcher))
        if who.service_class:
            choosable += [route.queue_name for route in candidates if route.matcher is None]
            return _chosen(who.service_class, choosable, fallback)
        if self._policy.loosest_limits:
            self._loosen([route for route in candidates if route.by_role])
        return Routes(candidates, fallback)

    def _loosen(self, routes: list[Route]) -> None:
        names = {route.queue_name for route in routes}
        queues = {queue.name: queue for queue in self._policy.queues if queue.name in names}
        if len(queues) > 1:
            for route in routes:
                route.rules = RuleSet(_loosened(queues[route.queue_name], list(queues.values())))


def _chosen(wanted: str, choosable: list[str], fallback: Route) -> Routes:
    for name in choosable:
        if name.lower() == wanted.lower():
            return Routes([], Route(name, "chosen by serviceclass"))
    options = ", ".join([f'"{name}"' for name in dict.fromkeys(choosable)])
    return Routes([], fallback, f'service class "{wanted}" is not one of yours: {options}')


def _loosened(queue: Queue, peers: list[Queue]) -> Queue:
    rules = [rule for rule in queue.rules if rule.rule_name not in LIMIT_METRICS]
    for limit in LIMIT_METRICS:
        stated = [rule for peer in peers for rule in peer.rules if rule.rule_name == limit]
        if len(stated) == len(peers):  # a class that states none has no limit
            rules.append(max(stated, key=lambda rule: rule.predicate[0].value))
    return replace(queue, rules=tuple(rules))
