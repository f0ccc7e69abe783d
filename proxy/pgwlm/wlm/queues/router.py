"""Which queue a statement goes to, and why.

Whatever depends only on the connection is worked out once, as `Routes`. Selectors on the
statement itself are all that is left to test per query.
"""

from dataclasses import replace
from typing import Final

from pgwlm.policy.model import Policy, Queue
from pgwlm.policy.service_class import LIMIT_METRICS
from pgwlm.sql.statement import Statement
from pgwlm.wlm.queues.client_settings import is_usable_tag
from pgwlm.wlm.queues.queue import SUPERUSER_QUEUE, QueueState, queues_of
from pgwlm.wlm.queues.rule_set import RuleSet
from pgwlm.wlm.queues.selectors import Identity, Matcher, Names, with_settings

MAX_REMEMBERED: Final = 4096


class Route:
    """A queue, and how a query came to be in it. Queries share routes, so a change makes a copy."""

    def __init__(
        self, routes: "Routes", queue: QueueState, reason: str, matcher: Matcher | None = None
    ) -> None:
        self.routes = routes
        self.queue = queue
        self.reason = reason
        self.by_role = matcher is not None and matcher.by_role and not matcher.by_statement
        self.matcher = matcher if matcher is not None and matcher.by_statement else None
        self.loosest_rules: RuleSet | None = None  # in place of the queue's own
        self.hop_to: QueueState | None = None  # a hop that waits for room, or for its cancel

    def heading_for(self, target: QueueState | None) -> "Route":
        route = Route(self.routes, self.queue, self.reason)
        route.loosest_rules, route.hop_to = self.loosest_rules, target
        return route

    def after_hop(self, target: QueueState) -> "Route":
        if target is self.queue:
            return self.heading_for(None)
        return Route(self.routes, target, f'hopped from "{self.queue.name}"')

    def among(self, routes: "Routes", hopped: bool) -> "Route":
        """The same route under a newer policy."""
        route = self.heading_for(None if self.hop_to and self.hop_to.retired else self.hop_to)
        route.routes, route.loosest_rules = routes, None
        for other in routes.candidates:
            if other.queue is self.queue and other.by_role and not hopped:
                route.loosest_rules = other.loosest_rules
        return route


class Routes:
    """The queues open to one identity, in the policy's order."""

    def __init__(
        self, policy: Policy, fallback: QueueState, reason: str, problem: str = ""
    ) -> None:
        self.policy = policy
        self.candidates: list[Route] = []
        self.problem = problem  # why its statements must be refused, if they must
        self.fallback = Route(self, fallback, reason)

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


UNROUTED: Final = Routes(Policy((), ""), QueueState(Queue(""), 0, False), "").fallback


class Router:
    def __init__(self, policy: Policy, queues: dict[str, QueueState] | None = None) -> None:
        self.policy = policy
        self._queues = queues or queues_of(policy, False, {})
        self._selectors = [
            (queue, Names(queue.restrict_to, True), [Matcher(each) for each in queue.selectors])
            for queue in policy.queues
        ]
        self._remembered: dict[Identity, Routes] = {}

    def route(self, who: Identity, statement: Statement, text: bytes) -> Route:
        return self.routes(who).pick(statement, text)

    def usable_tags(self, who: Identity, tags: dict[str, str]) -> dict[str, str]:
        """The tags that stand for WLM settings, but for those that would fail the statement."""
        usable = {name: text for name, text in tags.items() if is_usable_tag(name, text)}
        for name in ("serviceclass", "query_group"):
            if name in usable and self.routes(with_settings(who, usable)).problem:
                del usable[name]
        return usable

    def routes(self, who: Identity) -> Routes:
        routes = self._remembered.get(who)
        if routes is None:
            if len(self._remembered) >= MAX_REMEMBERED:
                self._remembered.clear()
            routes = self._remembered[who] = self._work_out(who)
        return routes

    def _work_out(self, who: Identity) -> Routes:
        policy, queues = self.policy, self._queues
        if who.query_group == SUPERUSER_QUEUE:
            role = Names(policy.superuser_queue_roles, True).first_of(who.roles)
            if who.superuser or role is not None:
                whose = "a superuser" if who.superuser else f'a member of "{role}"'
                reason = f'{whose} with query_group "superuser"'
                return Routes(policy, queues[SUPERUSER_QUEUE], reason)
        routes = Routes(policy, queues[policy.default_queue], "no other queue matches")
        choosable: list[str] = []
        for queue, allowed, matchers in self._selectors:
            listed = allowed.first_of(who.roles) is not None
            if listed:
                choosable.append(queue.name)
            for matcher in matchers:
                why = matcher.reason_for(who)
                if why is not None and (matcher.by_role or listed or not queue.restrict_to):
                    routes.candidates.append(Route(routes, queues[queue.name], why, matcher))
        if who.service_class:
            choosable += [route.queue.name for route in routes.candidates if route.matcher is None]
            return self._chosen(who, choosable, routes.fallback)
        by_role = [route for route in routes.candidates if route.by_role]
        if not policy.loosest_limits:  # classes made in SQL behave as Ocient's regardless
            by_role = [route for route in by_role if route.queue.name in policy.stored_queues]
        peers = list({route.queue.name: route.queue.config for route in by_role}.values())
        if len(peers) > 1:
            for route in by_role:
                route.loosest_rules = RuleSet(_loosened(route.queue.config, peers))
        return routes

    def _chosen(self, who: Identity, choosable: list[str], fallback: Route) -> Routes:
        """Naming the default queue sheds only what the client could have left unset."""
        wanted, default = who.service_class, self.policy.default_queue
        unlabelled = self.routes(Identity(who.roles, who.superuser, who.database))
        if all(route.matcher is not None for route in unlabelled.candidates):
            if wanted.lower() == default.lower():
                return unlabelled
            choosable = [default, *choosable]
        for name in choosable:
            if name.lower() == wanted.lower():
                return Routes(self.policy, self._queues[name], "chosen by serviceclass")
        options = ", ".join([f'"{name}"' for name in dict.fromkeys(choosable)])
        problem = f'service class "{wanted}" is not one of yours: {options}'
        return Routes(self.policy, fallback.queue, fallback.reason, problem)


def _loosened(queue: Queue, peers: list[Queue]) -> Queue:
    rules = [rule for rule in queue.rules if rule.rule_name not in LIMIT_METRICS]
    for limit in LIMIT_METRICS:
        stated = [rule for peer in peers for rule in peer.rules if rule.rule_name == limit]
        if len(stated) == len(peers):  # a class that states none has no limit
            rules.append(max(stated, key=lambda rule: rule.predicate[0].value))
    return replace(queue, rules=tuple(rules))
