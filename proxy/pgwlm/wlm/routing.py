"""Gives a query its queue, rules and priority, by the router and by what is known of its client."""

from pgwlm.policy.model import Policy
from pgwlm.sql.statement import WLM_SETTINGS
from pgwlm.wlm.client_settings import apply_client_settings
from pgwlm.wlm.enforcer import Enforcer
from pgwlm.wlm.query import REFUSED, Client, Query, Verdict
from pgwlm.wlm.queue import QueueState
from pgwlm.wlm.router import Identity, Route, Router, Routes
from pgwlm.wlm.scheduler import Scheduler, assign


class Routing:
    def __init__(self, policy: Policy, scheduler: Scheduler, enforcer: Enforcer) -> None:
        self.roles: dict[str, frozenset[str]] = {}  # by login
        self.user_priorities: dict[str, float] = {}
        self._router = Router(policy)
        self._queues: dict[str, QueueState] = {}
        self._scheduler = scheduler
        self._enforcer = enforcer

    def configure(self, policy: Policy, queues: dict[str, QueueState]) -> None:
        self._router = Router(policy)
        self._queues = queues

    def route(self, query: Query) -> Verdict | None:
        """Give the query its queue. Submitting it does this too, unless it has been done."""
        if query.statement.tags:
            self._read_tags(query)
        earlier_priority = query.priority
        route = self._pick(query)
        assert route.routes is not None
        if route.rules is not None:
            route = self._class_with_room(query, route)
        queue = self._queues[route.queue_name]
        assign(query, queue)
        query.route = route
        query.reason = route.reason
        query.priority = queue.priority
        if route.rules is not None:
            query.rules = route.rules
        refusal: Verdict | None = None
        if query.settings:
            assert route.routes is not None
            if route.routes.problem:
                refusal = Verdict(REFUSED, "42501", route.routes.problem, "", "RESET serviceclass.")
            else:
                refusal = apply_client_settings(query, queue)
            if refusal is not None:
                refusal = self._enforcer.unless_observed(
                    query, "client_settings", refusal, query.since
                )
        if query.client.priority or self.user_priorities:
            query.priority = self.granted_priority(query.client) or query.priority
        if query.reprioritized:
            query.priority = earlier_priority
        return refusal

    def follow_reload(self, query: Query) -> None:
        """A query that stays in its queue takes the new policy's rules and hop targets."""
        assert query.home is not None
        route = self._pick(query)
        assert route.routes is not None
        for other in route.routes.candidates:
            if other.queue_name == query.queue_name != route.queue_name and other.rules is not None:
                route = other
        query.route = route
        own = route.queue_name == query.queue_name and not query.left_queues
        query.rules = route.rules if own and route.rules is not None else query.home.rules

    def queue_for(self, query: Query) -> QueueState:
        return self._queues[self._pick(query).queue_name]

    def queue_of_connection(self, client: Client) -> QueueState:
        """Whose `max_connections` it counts against."""
        routes = self._routes(client, client.settings)
        by_connection = [route for route in routes.candidates if route.matcher is None]
        return self._queues[(by_connection[0] if by_connection else routes.fallback).queue_name]

    def roles_of(self, client: Client) -> frozenset[str]:
        return client.login_roles or self.roles.get(client.user) or frozenset([client.user])

    def granted_priority(self, client: Client) -> float:
        return client.priority or self.user_priorities.get(client.user, 0.0)

    def _read_tags(self, query: Query) -> None:
        tags = query.statement.tags
        if any(name in WLM_SETTINGS for name in tags):
            own = query.untagged = query.settings if query.untagged is None else query.untagged
            usable = self._router.usable_tags(self._identity(query.client, own), tags)
            query.settings = {name: text for name, text in {**own, **usable}.items() if text}

    def _routes(self, client: Client, settings: dict[str, str]) -> Routes:
        return self._router.routes(self._identity(client, settings))

    def _identity(self, client: Client, settings: dict[str, str]) -> Identity:
        return Identity(
            self.roles_of(client),
            client.superuser,
            client.database,
            client.application_name,
            settings.get("query_group", ""),
            settings.get("serviceclass", ""),
        )

    def _pick(self, query: Query) -> Route:
        client = query.client
        if query.settings is not client.settings:
            routes = self._routes(client, query.settings)
        elif client.routes is None:
            routes = client.routes = self._routes(client, client.settings)
        else:
            routes = client.routes
        return routes.pick(query.statement, query.text, query.encoding)

    def _class_with_room(self, query: Query, first: Route) -> Route:
        """Under `loosest_limits`, the slot may come from any of the user's classes."""
        assert first.routes is not None
        for route in first.routes.candidates:
            queue = self._queues[route.queue_name]
            if route.rules is not None and self._scheduler.has_room(queue, query, query.since):
                return route
        return first
