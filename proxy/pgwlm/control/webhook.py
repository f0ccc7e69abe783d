"""Tells a chat channel of aborts and refusals. A client's part in this is one count in a dict."""

import asyncio
import logging
from dataclasses import dataclass
from typing import Final

import aiohttp

from pgwlm.wlm.journal import RuleEvent
from pgwlm.wlm.manager import WorkloadManager
from pgwlm.wlm.query import Query

log = logging.getLogger(__name__)

GATHER_SECONDS: Final = 1.0
PAUSE_SECONDS: Final = 10.0  # at least, between two posts
TIMEOUT_SECONDS: Final = 10.0
MAX_LINES: Final = 20
_LONGEST_PAUSE: Final = 300.0
_LAST_POST_SECONDS: Final = 2.0
_VERBS: Final = {
    "abort": "aborted",
    "refuse": "refused",
    "log": "logged",
    "hop": "moved",
    "change_query_priority": "reprioritized",
}
# Slack pings by <!channel>, and its kin by @channel. A backtick would end the quoting.
_HARMLESS: Final = str.maketrans(
    {"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@\N{ZERO WIDTH SPACE}", "`": "'"}
)


@dataclass(slots=True)
class _Line:
    example: str
    count: int = 0


class Webhook:
    def __init__(self, manager: WorkloadManager) -> None:
        self.failures = 0
        self._manager = manager
        self._lines: dict[tuple[str, str, str], _Line] = {}  # by verb, queue and rule
        self._others = 0
        self._news = asyncio.Event()
        manager.journal.listeners.append(self._rule_fired)
        manager.journal.on_refusal = lambda query: self._note(
            "refused", query.queue_name, "", query
        )

    async def run(self) -> None:
        pause = PAUSE_SECONDS
        while True:
            await self._news.wait()
            await asyncio.sleep(GATHER_SECONDS)
            pause = PAUSE_SECONDS if await self._post() else min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def close(self) -> None:
        if self._lines:
            await self._post(_LAST_POST_SECONDS)

    def _rule_fired(self, event: RuleEvent) -> None:
        action = event.action.partition("(")[0]
        wanted = action in ("abort", "refuse") if event.notify is None else event.notify
        if wanted and action in _VERBS:
            verb = ("would have " if event.observed else "") + _VERBS[action]
            self._note(verb, event.queue_name, event.rule, event.query, event.measurements())

    def _note(self, verb: str, queue: str, rule: str, query: Query, measured: str = "") -> None:
        if not self._manager.settings.webhook:
            return
        line = self._lines.get((verb, queue, rule))
        if line is None and len(self._lines) < MAX_LINES:
            facts = [
                f"query {self._manager.journal.number(query)} of {_quoted(query.user)}",
                f"fingerprint {query.statement.fingerprint}",
                measured,
            ]
            line = self._lines[verb, queue, rule] = _Line(", ".join(filter(None, facts)))
        if line is None:
            self._others += 1
        else:
            line.count += 1
        self._news.set()

    async def _post(self, seconds: float = TIMEOUT_SECONDS) -> bool:
        """What is not delivered stays, and goes with the next post."""
        url, others = self._manager.settings.webhook, self._others
        counts = {key: line.count for key, line in self._lines.items()}
        self._news.clear()
        problem = await _send(url, self._text(), seconds) if url else ""
        if problem:
            self.failures += 1
            log.warning(
                "the webhook was not delivered: %s. pgwlm will try again. If this lasts, check the"
                " URL in the webhook setting.",
                problem,
            )
            self._news.set()
            return False
        self._others -= others
        for key, count in counts.items():
            self._lines[key].count -= count
        self._lines = {key: line for key, line in self._lines.items() if line.count}
        return True

    def _text(self) -> str:
        lines = [
            f"pgwlm {verb} {line.count:,} statement{'s' * (line.count > 1)} in queue"
            f" {_quoted(queue)}, by {f'rule {_quoted(rule)}' if rule else 'its limits'}"
            f" ({'such as ' * (line.count > 1)}{line.example})."
            for (verb, queue, rule), line in self._lines.items()
        ]
        return "\n".join(lines + [f"pgwlm acted on {self._others:,} more."] * (self._others > 0))


async def _send(url: str, text: str, seconds: float) -> str:
    """The problem, if any. An exception's own text may hold the URL, which is a secret."""
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(seconds)) as session,
            session.post(url, json={"text": text}, allow_redirects=False) as response,
        ):
            return "" if response.status < 300 else f"it answered with status {response.status}"
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return type(error).__name__


def _quoted(name: str) -> str:
    printable = "".join(each if each.isprintable() else "?" for each in name[:64])
    return f"`{printable.translate(_HARMLESS)}`"
