"""Answering one plain read from the cache or a replica. In any doubt, its own backend answers."""

import hashlib
from typing import Final

from pgwlm.session.backend import Backend
from pgwlm.session.request import Request
from pgwlm.session.result_cache import Entry, Fill
from pgwlm.session.shared import CATALOG_SECONDS
from pgwlm.session.steps import plan
from pgwlm.session.steps.asking import Context
from pgwlm.session.steps.eligibility import Eligibility, LoneRead
from pgwlm.session.steps.replicas import Replicas
from pgwlm.session.waiting import Step
from pgwlm.sql.statement import CACHEABLE, PORTABLE
from pgwlm.wire.messages import IDLE
from pgwlm.wlm.admission.scaling import LAG_PAUSE, Replica, is_held_back
from pgwlm.wlm.manager import STALL_SECONDS
from pgwlm.wlm.query import Query
from pgwlm.wlm.queues.client_settings import uses_cache
from pgwlm.wlm.queues.rule_set import NEVER
from pgwlm.wlm.ticket import DONE, WAITING

_FOLLOW_CHECK_SECONDS: Final = 0.5


def may_take(context: Context, request: Request, query: Query) -> bool:
    """This routes the query, if it is of a kind that could."""
    statement, batch = query.statement, request.batch
    if not statement.read or statement.light or statement.writes or batch.statements != 1:
        return False
    if not (context.is_autocommit(batch) or context.has_only_read(batch)):
        return False
    if context.manager.route(query, context.clock()) is not None:
        return False  # for `submit` to refuse it
    home = query.home
    return not home.observe and (home.config.cache_max_time > 0 or home.config.concurrency_scaling)


class Detour:
    def __init__(
        self,
        context: Context,
        eligibility: Eligibility,
        replicas: Replicas,
        request: Request,
        query: Query,
    ) -> None:
        self.read: LoneRead | None = None
        self.replica: Replica | None = None  # where it holds a slot
        self._context = context
        self._eligibility = eligibility
        self._replicas = replicas
        self._request = request
        self._query = query
        self._config = query.home.config
        self._fill: Fill | None = None
        self._scales = self._config.concurrency_scaling and context.waker.link.can_open_replicas()

    def look_up(self) -> Step[Entry | None]:
        """A cached result to serve. Without one, the statement may come to fill the cache."""
        context, query, config = self._context, self._query, self._config
        if config.cache_max_time == 0 or not uses_cache(query.settings):
            return None
        read = yield from self._lone_read(CACHEABLE)
        # Hits come faster than any backend's replies, without bound.
        if read is None or context.frontend.full_since != NEVER or query.state == DONE:
            return None
        client = query.client
        server = client.owner.server_id()
        names = repr((query.queue_name, server, client.database, len(query.text))).encode()
        parts = [names, self._eligibility.digest, query.text, read.description, read.request]
        key = hashlib.sha256(b"".join(parts)).digest()
        cache = context.shared.current_cache()
        asked_after = max(context.clock() - config.cache_max_time, context.state.wrote_at)
        entry = cache.find(key, asked_after)
        if entry is not None and not (yield from self._is_still_allowed(entry)):
            entry = None
        while entry is None and query.state != DONE:
            fill = cache.find_fill(key, asked_after)
            if fill is None:
                self._fill = cache.begin(key, query, config.cache_max_bytes, context.clock())
                break
            if context.backend.status != IDLE:
                break  # the one that leads may be waiting for this transaction's locks
            yield from self._follow(fill)
            entry = fill.entry
            # If the one that led never got to run, another leads. Else all would fail in turn.
            if fill.open or fill.query.run.started_at:
                break
        if entry is None or query.state == DONE:
            return None
        too_large = query.rules.may_abort_result(entry.rows, entry.row_bytes, entry.columns)
        return None if too_large else entry

    def may_scale(self) -> bool:
        same_queue = self._query.queue_name == self._config.name
        return self._scales and same_queue and bool(self._context.manager.scaling.replicas)

    def try_replica(self) -> Step[Backend | None]:
        """For a waiting query: one try, or one wait for a replica's slot."""
        context, query, scaling = self._context, self._query, self._context.manager.scaling
        read = self.read
        if read is None:
            self._scales = (yield from self._lone_read(PORTABLE)) is not None
            return None
        now, cores = context.clock(), context.manager.scheduler.capacity.cores
        replica = scaling.take(query, cores, self._replicas.to_avoid(now), context.waker.soon, now)
        if replica is None:
            yield LAG_PAUSE
            return None
        self.replica = replica
        estimating = plan.step(context, self._request, query)
        if estimating is not None:
            yield from estimating
        backend = yield from self._replicas.make_ready(replica, query, read)
        may_run = query.state == WAITING and self.may_scale() and not is_held_back(query)
        if backend is not None and may_run and context.frontend.outbox.is_between_messages():
            return backend
        self.leave_replica()
        return None

    def leave_replica(self) -> None:
        scaling, replica, self.replica = self._context.manager.scaling, self.replica, None
        scaling.forget(self._query, self._config.name)
        if replica is not None:
            scaling.give_back(replica, self._config.name)

    def forwarded_to(self, backend: Backend) -> None:
        fill, cache = self._fill, self._context.shared.cache
        if fill is not None and backend.outbox.is_between_messages():
            backend.copy_replies_to(lambda data: cache.add(fill, data))

    def seconds_to_fill(self) -> float:
        """Ocient's max_elapsed_time_for_caching: how long it may run on after its error."""
        query = self._query
        by_limit = query.verdict is not None and query.verdict.rule == "max_elapsed_time"
        if not by_limit or self._fill is None or not self._fill.open:
            return 0.0
        if self._context.backend.status != IDLE:  # the error must fail the transaction at once
            return 0.0
        ran = query.execution_time(self._context.clock())
        return query.home.config.max_elapsed_time_for_caching - ran

    def close(self, answered: bool) -> None:
        self.leave_replica()
        if self._fill is not None:
            self._context.shared.cache.end(self._fill, answered)

    def sign_result(self) -> None:
        """Once the query has finished, since history never skips one that has an id by then."""
        entry = None if self._fill is None else self._fill.entry
        if entry is not None:
            entry.was_made_by(self._context.manager.journal.number(self._query))

    def _lone_read(self, least: int) -> Step[LoneRead | None]:
        self.read = yield from self._eligibility.lone_read(self._request, self._query, least)
        return self.read

    def _is_still_allowed(self, entry: Entry) -> Step[bool]:
        """A REVOKE may have gone straight to the server. Planning checks the privileges."""
        now = self._context.clock()
        if now >= entry.allowed_at + CATALOG_SECONDS:
            if (yield from plan.explain(self._context, self._request)) is None:
                return False
            entry.was_allowed(now)
        return True

    def _follow(self, fill: Fill) -> Step[None]:
        """A follower is in no queue, so it must see to it that it holds nobody up."""
        context, query = self._context, self._query
        fill.followers.append(context.waker.soon)
        while fill.open and query.state != DONE and not context.manager.locks.blocks(query.client):
            if context.clock() - fill.query.client.owner.stalled_since() >= STALL_SECONDS:
                break
            yield _FOLLOW_CHECK_SECONDS
        context.manager.waited_for_cache(query, context.clock())
