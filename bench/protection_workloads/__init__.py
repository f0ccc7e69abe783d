"""What bench.protection runs. Each workload is a module here with a `WORKLOAD`."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

Shape = Callable[[Random], str]  # gives a statement, with other literals each time


class Workload(NamedTuple):
    setup: str  # a psql script; `:scale` is 1 at full size
    dashboards: list[Shape]
    reports: list[Shape]
    science: list[Shape]
    load_table: str
    load_row: Callable[[Random], str]  # one line for COPY
    load_rows: int  # in one load, at full size
    dashboards_per_second: float = 40  # beside the flood
    dashboards_in_transactions: bool = False
