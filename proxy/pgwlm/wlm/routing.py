"""Gives a query its route, slot count and priority, by what is known of it and of its client."""

from typing import Final

from pgwlm.sql.statement import WLM_SETTINGS
from pgwlm.wlm.admission.scheduler import Scheduler
from pgwlm.wlm.journal import Journal
from pgwlm.wlm.query import REFUSED, Client, Query, Verdict
from pgwlm.wlm.queues.client_settings import SLOT_COUNT, problem_in, problem_with
from pgwlm.wlm.queues.priority import parse_priority, within_bounds
from pgwlm.wlm.queues.queue import QueueState
from pgwlm.wlm.queues.router import Route, Router, Routes
from pgwlm.wlm.queues.selectors import Identity, with_settings

_INSUFFICIENT_PRIVILEGE: Final = "42501"
_INVALID_PARAMETER_VALUE: Final = "22023"


class Routing:
    def __init__(self, router: Router, scheduler: Scheduler, journal: Journal) -> None:
        self.roles: dict[str, frozenset[str]] = {}  # by login
        self.user_priorities: dict[str, float] = {}
        self._router = router
        self._scheduler = scheduler
        self._journal = journal

    def set_router(self, router: Router) -> None:
        self._router = router

    def route(self, query: Query, now: float) -> None:
        """If its own settings forbid it to run, the query gets a verdict as well."""
        if query.statement.tags:
            self._read_tags(query)
        route = self._pick(query)
        if route.loosest_rules is not None:
            route = self._first_with_room(query, route, now)
        priority = query.priority
        query.assign(route, route.queue.priority)
        if query.settings:
            self._apply_settings(query, now)
        if not query.reprioritized:
            if not (query.client.priority or self.user_priorities):
                return
            priority = self.granted_priority(query.client) or query.priority
        query.assign(route, priority)

    def follow_reload(self, query: Query) -> None:
        """A query that stays in its queue takes the new policy's limits and hop targets."""
        if query.route.routes.policy is not self._router.policy:
            hopped = any(stay.queue_name != query.queue_name for stay in query.stays)
            query.set_route(query.route.among(self._routes_for(query), hopped))

    def queue_for(self, query: Query) -> QueueState:
        return self._pick(query).queue

    def queue_of_connection(
        self, client: Client, settings: dict[str, str] | None = None
    ) -> QueueState:
        """Whose `max_connections` it counts against."""
        routes = self._router.routes(self._identity(client, settings or client.settings))
        by_connection = [route for route in routes.candidates if route.matcher is None]
        return (by_connection[0] if by_connection else routes.fallback).queue

    def roles_of(self, client: Client) -> frozenset[str]:
        return client.login_roles or self.roles.get(client.user) or frozenset([client.user])

    def granted_priority(self, client: Client) -> float:
        return client.priority or self.user_priorities.get(client.user, 0.0)

    def priority_instead(self, client: Client, settings: dict[str, str]) -> float | None:
        """What the connection's statements start with, if not the priority in its settings."""
        text, queue = settings.get("priority", ""), self.queue_of_connection(client, settings)
        if problem_with("priority", text) or queue.observe:
            client.tell_of_cap("")
            return None
        priority = self.granted_priority(client) or self._capped(client, queue, text)
        return None if priority == parse_priority(text) else priority

    def _capped(self, client: Client, queue: QueueState, text: str) -> float:
        asked = parse_priority(text)
        priority, message = within_bounds(asked, queue.config, True), ""
        if priority != asked and not (queue.observe or self.granted_priority(client)):
            verb, bound = ("capped at", "max") if priority < asked else ("raised to", "min")
            why = f'the {bound}_priority of queue "{queue.name}"'
            message = f"priority {asked:g} is {verb} {priority:g}, {why}"
        client.tell_of_cap(message)
        return priority

    def _read_tags(self, query: Query) -> None:
        tags, own = query.statement.tags, query.untagged_settings
        if any(name in WLM_SETTINGS for name in tags):
            usable = self._router.usable_tags(self._identity(query.client, own), tags)
            given = {**own, **usable, **query.statement.using}
            query.settings = {name: text for name, text in given.items() if text}

    def _apply_settings(self, query: Query, now: float) -> None:
        home, refusal = query.home, _refusal_of(query)
        if refusal is None:
            query.slot_count = int(float(query.settings.get(SLOT_COUNT, "1")))
            if "priority" in query.settings:
                priority = self._capped(query.client, home, query.settings["priority"])
                query.assign(query.route, priority)
        elif home.observe:
            self._journal.would_refuse(query, "client_settings", refusal.message, now)
        else:
            query.set_verdict(refusal)

    def _identity(self, client: Client, settings: dict[str, str]) -> Identity:
        roles = self.roles_of(client)
        who = Identity(roles, client.superuser, client.database, client.application_name)
        return with_settings(who, settings)

    def _routes_for(self, query: Query) -> Routes:
        client = query.client
        if query.settings is not client.settings:
            return self._router.routes(self._identity(client, query.settings))
        routes = client.routes
        if routes is None:
            routes = self._router.routes(self._identity(client, client.settings))
            client.set_routes(routes)
        return routes

    def _pick(self, query: Query) -> Route:
        return self._routes_for(query).pick(query.statement, query.text, query.encoding)

    def _first_with_room(self, query: Query, first: Route, now: float) -> Route:
        """Under `loosest_limits`, the slot may come from any of the user's classes."""
        for route in first.routes.candidates:
            if route.loosest_rules and self._scheduler.has_room(route.queue, query, now):
                return route
        return first


def _refusal_of(query: Query) -> Verdict | None:
    problem = query.route.routes.problem
    if problem:
        return Verdict(REFUSED, _INSUFFICIENT_PRIVILEGE, problem, "", _hint(query, "serviceclass"))
    for name, text in query.settings.items():
        problem = problem_in(query.home, name, text)
        if problem:
            return Verdict(REFUSED, _INVALID_PARAMETER_VALUE, problem, "", _hint(query, name))
    return None


def _hint(query: Query, setting: str) -> str:
    if setting in query.statement.using:
        return "Give another value, or remove the USING clause."
    return f"SET another value, or RESET {setting}."
