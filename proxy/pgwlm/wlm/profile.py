"""What recent runs say about a fingerprint or a connection. `auto.predictor` keeps both."""

from typing import Final

UNKNOWN_SECONDS: Final = 0.5
PROVEN_AFTER: Final = 3  # runs


class ConnectionRecord:
    def __init__(self) -> None:
        self.heavy_seconds = 0.0  # what its last statement took, if that proved heavy
        self.quick = 0  # statements since then
        self.quick_and_new = 0  # those of them that were tiny, and the first of their fingerprint


class Profile:
    def __init__(self) -> None:
        self.runs = 0  # to the end
        self.typical = UNKNOWN_SECONDS
        self.high = 0.0  # follows a slow run at once, and a fast one gradually
        self.tiny = False
        self.brief = False

        self.erratic = 0  # runs to go
        self.was_brief = False  # in its last run, or in any while it has been erratic
        self.slow_seconds = 0.0  # a slow run, and its plan's cost if that is known
        self.slow_cost = 0.0
        self.strikes = 0  # overruns while it has been erratic
        self.barred = 0  # runs for which it still counts as slow, whatever they take
        self.overrunning = 0

        self.processes = 1.0  # how many it keeps runnable
        self.awake = 1.0  # the share of samples in which it had any
        self.sleeps = False
        self.samples = 0
        self.doublings = 0  # of its memory budget
        self.runs_unspilled = 0

    def proven(self) -> bool:
        return self.runs >= PROVEN_AFTER and self.erratic == 0

    def suspect(self) -> bool:
        return self.barred > 0 or self.overrunning > 0
