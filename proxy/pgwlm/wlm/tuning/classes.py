"""Sorts the senders in a history into classes of work, and finds selectors that tell them apart."""

from itertools import permutations
from typing import Final

from pgwlm.policy import values
from pgwlm.wlm.admission.short_lane import LONGEST_ADAPTIVE
from pgwlm.wlm.auto.predictor import BRIEF_SECONDS, MUCH_LONGER
from pgwlm.wlm.tuning.history import Record, Sender, order_of

INTERACTIVE: Final = "interactive"
REPORTS: Final = "reports"
LOADS: Final = "loads"
OTHER: Final = "other"

# Tags that name a workload. Others, such as a trace's id, differ with every statement.
TELLING_TAGS: Final = ("tool", "app", "application", "service", "team", "workload", "job")

MAX_SELECTORS: Final = 200  # for one queue
_MOSTLY: Final = 0.75  # of a sender's time
_FEW: Final = 0.02  # of its statements
_ACCIDENTS: Final = 0.002  # so few long statements say nothing of a sender, however long they are
_STRAYS: Final = 0.05  # of what a selector takes, by count or by time, may be of another class

Condition = tuple[str, str]  # a selector's key, or "tags." and a tag's, and one name
Term = tuple[Condition, ...]  # all of which must hold


class _Source:
    """Statements that no selector could tell apart."""

    def __init__(self, sender: Sender, tags: dict[str, str]) -> None:
        self.terms = _terms(sender, tags)
        self.count = self.long = 0
        self.seconds = self.long_seconds = self.writing = 0.0

    def work_class(self) -> str:
        """By where its time goes: a build tool sends many quick statements for each long one."""
        long_time, long_count = self.long_seconds / (self.seconds or 1.0), self.long / self.count
        if long_time >= _MOSTLY and long_count > _ACCIDENTS:
            return LOADS if 2 * self.writing > self.seconds else REPORTS
        return INTERACTIVE if long_time <= 1 - _MOSTLY or long_count <= _FEW else OTHER


def long_seconds(records: list[Record]) -> float:
    """A statement is long unless it is much shorter than those that take up the server's time."""
    seconds = [record.work + record.rest for record in records]
    left = sum(seconds) / 2
    for index in order_of(seconds):
        left -= seconds[index]
        if left <= 0:
            break
    return max(BRIEF_SECONDS, min(seconds[index] / MUCH_LONGER, LONGEST_ADAPTIVE))


def find_classes(records: list[Record], long: float) -> dict[str, list[Term]]:
    """Each class that can be selected, in the order in which their queues must stand."""
    sources = _sources(records, long)
    if len(sources) == 1 and _FEW < sources[0].long / sources[0].count < 0.5:
        return {}  # one login for all kinds of work
    takers: dict[Term, list[_Source]] = {}
    ranks: dict[Term, int] = {}
    for source in sources:
        for term, rank in source.terms.items():
            takers.setdefault(term, []).append(source)
            ranks[term] = rank
    ranked = sorted(
        [(ranks[term], -sum([each.count for each in takers[term]]), term) for term in takers]
    )
    preferred = {term: takers[term] for _, _, term in ranked}

    # The first queue that selects a statement gets it, so a class with no mark of its own can
    # still be had by what it shares with those before it.
    best: dict[str, list[Term]] = {}
    most = 0
    for order in permutations((INTERACTIVE, REPORTS, LOADS)):
        taken: set[_Source] = set()
        selectors = {name: _select(name, preferred, taken) for name in order}
        if len(taken) > most:
            most, best = len(taken), selectors
    return {name: terms for name, terms in best.items() if terms}


def _sources(records: list[Record], long: float) -> list[_Source]:
    sources: dict[tuple[object, ...], _Source] = {}
    for record in records:
        sender, statement = record.sender, record.statement
        if statement.light:
            continue  # every tool sends these, and they pass by the short lane anyway
        label = sender.settings.get("query_group")
        tags = tuple(statement.tags.items())
        key = (sender.user, sender.roles, sender.database, sender.application_name, label, tags)
        source = sources.get(key)
        if source is None:
            source = sources[key] = _Source(sender, statement.tags)
        seconds = record.work + record.rest
        source.count += 1
        if seconds >= long:
            source.long += 1
            source.long_seconds += seconds
        source.seconds += seconds
        if statement.writes or statement.spared:
            source.writing += seconds
    return list(sources.values())


def _terms(sender: Sender, tags: dict[str, str]) -> dict[Term, int]:
    """Every way to select the sender, ranked. Roles come first, as a client can't choose them."""
    login = ("user_group", sender.user)
    groups = [role for role in sender.roles if role != sender.user and not role.startswith("pg_")]
    marks = [("query_group", sender.settings.get("query_group", ""))]
    marks += [(f"tags.{key}", tags.get(key, "")) for key in TELLING_TAGS]
    marks += [("application_name", sender.application_name), ("database", sender.database)]
    terms: dict[Term, int] = {(("user_group", role),): 0 for role in groups}
    terms[(login,)] = 1
    for position, mark in enumerate(marks):
        terms[(login, mark)] = 2 + len(marks) + position
        terms[(mark,)] = 2 + position
    return {term: rank for term, rank in terms.items() if all(_fits(name) for _, name in term)}


def _fits(name: str) -> bool:
    """Whether a policy file can hold the name exactly as it is."""
    try:
        return values.text(name) == name
    except ValueError:
        return False


def _select(name: str, takers: dict[Term, list[_Source]], taken: set[_Source]) -> list[Term]:
    """Terms that fit the class by themselves come before those that rely on an earlier queue."""
    terms: list[Term] = []
    for by_itself in (True, False):
        for term, sources in takers.items():
            free = [source for source in sources if source not in taken]
            judged = sources if by_itself else free
            strays = [source for source in judged if source.work_class() != name]
            adds = any(source.work_class() == name for source in free)
            if adds and _are_few(strays, judged) and len(terms) < MAX_SELECTORS:
                terms.append(term)
                taken.update(free)
    return terms


def _are_few(some: list[_Source], among: list[_Source]) -> bool:
    count = sum([source.count for source in among])
    seconds = sum([source.seconds for source in among])
    return (
        sum([source.count for source in some]) <= _STRAYS * count
        and sum([source.seconds for source in some]) <= _STRAYS * seconds
    )
