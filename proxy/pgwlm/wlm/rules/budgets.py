"""Charging a query to its user, and reading the user's totals back as rule metrics."""

import math
from typing import Final

from pgwlm.wlm.query import Query
from pgwlm.wlm.ticket import DONE, PARKED

FREE_SECONDS: Final = 2.0  # of a ping or a catalog query: a user can always ask what is left


def charge(query: Query, now: float) -> None:
    """What it has used since it was last charged. For a query that has started."""
    run, measured = query.run, query.run.measured
    seconds = query.execution_time(now)
    cpu = None if measured is None else measured.get("query_cpu_time")
    if cpu is None:  # what ends before any sample is taken to have used one core
        cpu = seconds if query.state == DONE else 0.0
    count = float(_is_uncounted(query))
    seconds, cpu = max(0.0, seconds - run.charged), max(0.0, cpu - run.charged_cpu)
    run.charged += seconds
    run.charged_cpu += cpu
    run.counted = True
    account = query.account
    for ledger in query.home.ledgers:
        ledger.charge(account, seconds, cpu, count)


def total(name: str, window: float, query: Query, now: float) -> float:
    """NaN, which satisfies no comparison, for what no budget may stop."""
    if query.run.supervised or query.state == DONE or query.state == PARKED:
        return math.nan
    if query.statement.light and query.execution_time(now) < FREE_SECONDS:
        return math.nan
    for ledger in query.home.ledgers:
        if ledger.window == window:
            account = ledger.account(query.account)
            if name == "user_query_count":
                return account.count + float(_is_uncounted(query))
            return account.seconds if name == "user_execution_time" else account.cpu
    return math.nan


def _is_uncounted(query: Query) -> bool:
    return not (query.run.counted or query.attempt or query.statement.light)
