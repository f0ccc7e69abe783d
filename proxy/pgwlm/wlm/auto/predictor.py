"""What a statement is likely to cost: from recent runs with its fingerprint, or from its plan.

The plan is wanted only for a fingerprint that has never finished, is slow, or is erratic: one whose
run time has lately jumped, because of its parameters or because the data has changed.
"""

from typing import Final

from pgwlm.wlm.profile import PROVEN_AFTER, UNKNOWN_SECONDS, Profile
from pgwlm.wlm.query import COST_UNASKED, Query

GENERATION: Final = 10_000  # at most twice this many fingerprints are remembered
TINY_SECONDS: Final = 0.02
BRIEF_SECONDS: Final = 0.1
SHORT_SECONDS: Final = 0.25
MUCH_LONGER: Final = 8.0
ESTABLISHED_AFTER: Final = 20  # runs; one overrun among so many may be the server's hiccup
ERRATIC_RUNS: Final = 100  # without another jump, until a fingerprint is trusted again

_WEIGHT: Final = 0.25  # of the newest run
_LONGEST_GUESS: Final = 5.0  # seconds, for a statement of which nothing is known
_MOST_STRIKES: Final = 6
_FIRST_SECONDS_PER_COST: Final = 5e-6
_OPAQUE_COST: Final = 1.0  # a cheaper plan only calls functions, and can't see into them
_LEAST_TELLING_COST: Final = 1000.0  # a cheaper plan's time says nothing of the server's speed
_ASLEEP: Final = 0.05  # a share of samples
_MOST_DOUBLINGS: Final = 3
_RUNS_PER_HALVING: Final = 20


class Predictor:
    def __init__(self) -> None:
        self.long_run = UNKNOWN_SECONDS  # what statements that aren't short have lately taken
        self._first_run = UNKNOWN_SECONDS  # the same, of those that were new
        self.crowding = 1.0  # how much an overloaded server stretches every run
        self.blind = True  # there are no samples, so a slow run may have been a blocked one
        self.seconds_per_cost = _FIRST_SECONDS_PER_COST
        self._recent: dict[int, Profile] = {}
        self._older: dict[int, Profile] = {}

    def remembered(self) -> int:
        return len(self._recent) + len(self._older)

    def profile(self, query: Query) -> Profile:
        profile = query.profile
        if profile is not None:
            return profile
        key = query.statement.fingerprint ^ query.client.database_key
        profile = self._recent.get(key)
        if profile is None:
            profile = self._older.pop(key, None) or Profile()
            if len(self._recent) >= GENERATION:
                self._older, self._recent = self._recent, {}
            self._recent[key] = profile
        query.profile = profile
        return profile

    def wants_plan(self, query: Query) -> bool:
        statement, profile = query.statement, self.profile(query)
        if query.cost != COST_UNASKED or statement.light or not statement.explainable:
            return False
        if query.run.next_fetch >= 0:
            return False
        unverified = self.blind and query.home.auto and profile.samples == 0 and not profile.brief
        is_slow = profile.typical > SHORT_SECONDS and not profile.sleeps
        return profile.runs == 0 or profile.erratic > 0 or is_slow or unverified

    def is_light(self, query: Query) -> bool:
        """Whether it needs no room on the server.

        A brief write mostly waits, for locks and for its commit, and may hold locks itself.
        """
        profile, client = self.profile(query), query.client
        if query.stays and was_restarted(query):
            return self.blind and self._may_only_wait(query)
        if query.run.next_fetch >= 0:
            return query.run.next_fetch < TINY_SECONDS or (self.blind and client.mid_work)
        if profile.tiny or profile.sleeps:
            return not query.overran
        if profile.brief and (query.statement.writes or client.mid_work):
            return True
        if client.record.quick_and_new >= ESTABLISHED_AFTER and profile.high < TINY_SECONDS:
            return True
        if profile.erratic and client.record.quick >= ESTABLISHED_AFTER and self._looks_tiny(query):
            return True  # the slow runs were other connections'
        return self.blind and (client.mid_work or self._may_only_wait(query))

    def _may_only_wait(self, query: Query) -> bool:
        """Without samples, a long run alone does not show that it works hard."""
        works = self.profile(query).samples > 0 or not self.is_cheap(query.cost)
        heavy = works and self.seconds(query) >= BRIEF_SECONDS
        return not (heavy or self.wants_plan(query))

    def is_unknown(self, query: Query) -> bool:
        """Whether there is no evidence against it: a run, or its plan."""
        profile = self.profile(query)
        heavy = self._unfinished(profile, query.cost) >= BRIEF_SECONDS
        heavy = heavy or not self.is_cheap(query.cost)
        return not (profile.runs or heavy or was_restarted(query))

    def is_doubted(self, query: Query) -> bool:
        """Whether it may be quick, and either its connection or some of its runs have been."""
        profile = self.profile(query)
        is_open = profile.runs == 0 or profile.erratic > 0
        was_quick = query.client.record.quick > 0 or profile.was_brief
        return was_quick and is_open and self.may_be_quick(query)

    def may_be_quick(self, query: Query) -> bool:
        """Whether only weak evidence is against it.

        That is a plan alone, or runs that may differ by arguments or data which no plan can see.
        """
        profile = self.profile(query)
        if query.client.record.heavy_seconds or was_restarted(query):
            return False
        if profile.runs == 0:
            return self._unfinished(profile, query.cost) < BRIEF_SECONDS
        may_differ = profile.runs == 1 or profile.erratic > 0 or query.statement.kind == "copy_from"
        return may_differ and self.is_cheap(query.cost)

    def is_uncertain(self, query: Query, one_like_it_runs: bool) -> bool:
        """Whether only its plan is against it, or a long wait would rest on unproven runs."""
        profile = self.profile(query)
        if was_restarted(query) or self.wants_plan(query) or self.is_unknown(query):
            return False
        if profile.runs == 0 and self._unfinished(profile, query.cost) < BRIEF_SECONDS:
            return True
        if profile.was_brief and self.is_cheap(query.cost):
            return True  # its arguments decide
        if one_like_it_runs and not self.is_cheap(query.cost):
            return False  # that one bears the plan out
        is_open = not profile.proven() or query.statement.kind == "copy_from"
        return is_open and self.seconds(query) > _LONGEST_GUESS

    def is_cheap(self, cost: float) -> bool:
        return cost * self.seconds_per_cost < BRIEF_SECONDS

    def seconds(self, query: Query) -> float:
        if query.run.next_fetch >= 0:
            return query.run.next_fetch
        expected = self._expected(query, self.profile(query), query.cost)
        for stay in query.stays:
            if stay.restarted:
                expected = max(expected, stay.left_at - stay.started_at)
        return expected

    def _expected(self, query: Query, profile: Profile, cost: float) -> float:
        if query.overran:
            return max(profile.typical, profile.slow_seconds, self.long_run)
        if profile.runs == 0:
            by_plan = cost * self.seconds_per_cost if cost > 0 else UNKNOWN_SECONDS
            so_far = self._unfinished(profile, cost)
            is_telling = cost > 0 and (by_plan >= BRIEF_SECONDS or so_far < profile.high)
            if is_telling or not query.home.auto:
                return max(by_plan, so_far)
            # A cheap plan may call anything. If it has to wait, that is because its like are long.
            alike = query.client.record.heavy_seconds or min(self._first_run, _LONGEST_GUESS)
            return max(alike, 2 * so_far)
        if profile.erratic == 0 and not self._is_much_cheaper(profile, cost):
            return profile.typical
        comparable = cost > 0 and profile.slow_cost > 0
        if profile.suspect() and not (comparable and 2 * cost < profile.slow_cost):
            return max(profile.typical, profile.slow_seconds)
        if comparable:
            return profile.slow_seconds * cost / profile.slow_cost
        if cost > _OPAQUE_COST:
            return min(profile.typical, cost * self.seconds_per_cost)
        return max(profile.typical, query.client.record.heavy_seconds)  # nothing else tells which

    def _unfinished(self, profile: Profile, cost: float) -> float:
        """How long a first run has lasted. That says nothing of a case with a far cheaper plan."""
        is_other_case = profile.high >= BRIEF_SECONDS and self._is_much_cheaper(profile, cost)
        return 0.0 if is_other_case else profile.high

    def _looks_tiny(self, query: Query) -> bool:
        return 0 <= query.cost * self.seconds_per_cost < TINY_SECONDS and not query.overran

    def _is_much_cheaper(self, profile: Profile, cost: float) -> bool:
        """Than its slow runs, whose plans are known only if they had to wait."""
        if profile.slow_cost > 0:
            return 0 < cost * MUCH_LONGER < profile.slow_cost
        return cost > _OPAQUE_COST and cost * self.seconds_per_cost < TINY_SECONDS

    def ran(self, query: Query, seconds: float, to_the_end: bool) -> None:
        profile, peaks, record = self.profile(query), query.run.peaks, query.client.record
        if profile.tiny and seconds < TINY_SECONDS:
            if not query.statement.light:
                record.heavy_seconds = 0.0
                record.quick += 1
            profile.runs += 1
            profile.typical += _WEIGHT * (seconds - profile.typical)
            profile.high += _WEIGHT * (seconds - profile.high)
            return
        if peaks is not None:
            # A wait for someone's lock says nothing about the next run.
            seconds = max(0.0, seconds - peaks.get("query_blocked_time", 0.0))
            _note_spill(profile, peaks.get("query_temp_blocks_to_disk", 0.0) > 0)
        seconds /= self.crowding
        if seconds * profile.awake >= BRIEF_SECONDS:
            record.heavy_seconds, record.quick, record.quick_and_new = seconds, 0, 0
        elif not query.statement.light:
            record.heavy_seconds = 0.0
            record.quick += 1
            record.quick_and_new += int(profile.runs == 0 and seconds < TINY_SECONDS)
        if to_the_end or (profile.runs > 0 and seconds > max(profile.typical, SHORT_SECONDS)):
            self._calibrate(profile, query.cost, seconds)
            _note_slow_plan(profile, query.cost, seconds)
            _note_run(profile, seconds)
        else:  # cut short, so it would have taken at least this long
            profile.high = max(profile.high, seconds)

    def overran(self, query: Query, seconds: float) -> None:
        """It was let past the line as short, and isn't. `overrun_ended` must follow."""
        profile = self.profile(query)
        if profile.overrunning == 0:  # those that overrun together have one cause
            profile.strikes += 1 if profile.runs >= ESTABLISHED_AFTER else 2
            profile.strikes = min(profile.strikes, _MOST_STRIKES)
            profile.barred = 1 << profile.strikes if profile.strikes > 1 else 0
        profile.overrunning += 1
        profile.erratic = ERRATIC_RUNS
        profile.high = max(profile.high, seconds)
        profile.slow_seconds = max(profile.slow_seconds, seconds)
        _judge(profile)
        self.costed(query, query.cost)

    def costed(self, query: Query, cost: float) -> None:
        """The plan of one that overran tells its fingerprint's slow runs from the quick ones."""
        profile = self.profile(query)
        query.cost = cost
        if query.overran and cost > 0 and profile.barred:
            profile.slow_cost = cost

    def overrun_ended(self, query: Query) -> None:
        profile = self.profile(query)
        profile.overrunning -= 1
        _judge(profile)

    def seen_using(self, query: Query, processes: float, seconds: float) -> None:
        """`seconds` is how long it has been busy."""
        profile = self.profile(query)
        profile.samples += 1
        weight = max(_ASLEEP / 2, 1 / profile.samples)
        profile.awake += weight * (min(1.0, processes) - profile.awake)
        _judge(profile)
        profile.processes += max(_WEIGHT, 1 / profile.samples) * (processes - profile.processes)
        self.seen_busy(query, seconds)

    def seen_busy(self, query: Query, seconds: float) -> None:
        """A fingerprint's first run is evidence before it ends."""
        profile = self.profile(query)
        if profile.runs == 0:
            profile.high = max(profile.high, seconds / self.crowding)
            if query.cost > 0 and seconds / self.crowding >= BRIEF_SECONDS:
                profile.slow_cost = min(query.cost, profile.slow_cost or query.cost)

    def _calibrate(self, profile: Profile, cost: float, seconds: float) -> None:
        if seconds > SHORT_SECONDS:
            self.long_run += _WEIGHT * (seconds - self.long_run)
            if profile.runs == 0:
                self._first_run += _WEIGHT * (seconds - self._first_run)
        if cost > _LEAST_TELLING_COST and seconds > TINY_SECONDS:
            error = seconds / (cost * self.seconds_per_cost)
            self.seconds_per_cost *= max(1 / MUCH_LONGER, min(error, MUCH_LONGER)) ** _WEIGHT


def was_restarted(query: Query) -> bool:
    """Such a statement has had its chance to be short."""
    return any(stay.restarted for stay in query.stays)


def _judge(profile: Profile) -> None:
    sampled = profile.samples >= PROVEN_AFTER
    profile.sleeps = sampled and profile.awake < _ASLEEP and not profile.suspect()
    profile.tiny = profile.proven() and profile.typical < TINY_SECONDS
    profile.brief = profile.runs > 0 and profile.typical < BRIEF_SECONDS and not profile.suspect()


def _note_run(profile: Profile, seconds: float) -> None:
    if profile.runs == 0:
        profile.typical = seconds
    shorter, longer = min(seconds, profile.typical), max(seconds, profile.typical)
    weight = _WEIGHT
    if longer > SHORT_SECONDS and longer > MUCH_LONGER * shorter:
        profile.erratic = ERRATIC_RUNS
        weight = _WEIGHT if seconds > profile.typical else 2 * _WEIGHT
    elif profile.erratic > 0:
        profile.erratic -= 1
        if profile.erratic == 0:
            profile.strikes = 0
            profile.slow_cost = profile.slow_seconds = 0.0
    profile.was_brief = seconds < BRIEF_SECONDS or (profile.was_brief and profile.erratic > 0)
    profile.runs += 1
    profile.barred = max(0, profile.barred - 1)
    profile.typical += weight * (seconds - profile.typical)
    profile.high = max(seconds, profile.high + _WEIGHT * (seconds - profile.high))
    _judge(profile)


def _note_slow_plan(profile: Profile, cost: float, seconds: float) -> None:
    """Keep a slow run to compare plans with, until a plan that costs as much proves quick."""
    if seconds > SHORT_SECONDS:
        if cost > 0:
            profile.slow_cost, profile.slow_seconds = cost, seconds
        elif profile.slow_cost == 0:
            profile.slow_seconds = seconds
    elif 2 * cost >= profile.slow_cost and 4 * seconds < profile.slow_seconds:
        profile.slow_cost = 0.0


def _note_spill(profile: Profile, spilled: bool) -> None:
    """More memory is given up slowly, since not spilling may be just what it bought."""
    profile.runs_unspilled = 0 if spilled else profile.runs_unspilled + 1
    if spilled:
        profile.doublings = min(profile.doublings + 1, _MOST_DOUBLINGS)
    elif profile.runs_unspilled % _RUNS_PER_HALVING == 0:
        profile.doublings = max(profile.doublings - 1, 0)
