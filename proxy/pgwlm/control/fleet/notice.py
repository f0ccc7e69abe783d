"""Everything that a member publishes, and its form in the table.

Proxies of two releases meet during an upgrade, so a field is only ever added, and with a default.
"""

import json
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from pgwlm.session.shared import Call
from pgwlm.wlm.fleet.member import Report
from pgwlm.wlm.fleet.sharing import Share
from pgwlm.wlm.fleet.usage import Usage

# One caller's calls, timed by the coordinator's clock, and the logins that it may signal.
Signalled = tuple[list[Call], list[str]]


class Notice(NamedTuple):
    name: str  # for the others' logs
    policy: str  # a digest
    report: Report
    schema_changes: int  # DDL, GRANT and REVOKE by its own clients, so far
    cancels: dict[str, tuple[int, str]]  # by ticket: a pid, and proof of its cancel key
    answers: dict[str, bool]  # by ticket: whether the session was here
    backends: int = 0
    in_the_way: tuple[int, ...] = ()  # the pids of its clients among the others' lock holders
    logins: tuple[str, ...] = ()  # of its clients
    signals: Mapping[str, Signalled] = MappingProxyType({})  # by ticket; answered as cancels are
    retired: bool = False  # it takes no more logins
    control_connections: int = 4  # beside its backends; no release keeps more
    # Only among the processes of a restart:
    connections: int = 0
    usage: Mapping[str, Usage] = MappingProxyType({})  # by queue


def encode(notice: Notice) -> str:
    shares = {name: share._asdict() for name, share in notice.report.shares.items()}
    usage = {name: each._asdict() for name, each in notice.usage.items()}
    report = notice.report._asdict() | {"shares": shares}
    mappings = {"report": report, "usage": usage, "signals": dict(notice.signals)}
    return json.dumps(notice._asdict() | mappings)


def decode(text: str) -> Notice:
    notice = json.loads(text)
    report = notice["report"]
    report["shares"] = {
        name: Share(**_known(Share._fields, share)) for name, share in report["shares"].items()
    }
    notice["report"] = Report(**_known(Report._fields, report))
    notice["usage"] = {
        name: Usage(**_known(Usage._fields, each)) for name, each in notice.get("usage", {}).items()
    }
    notice["in_the_way"] = tuple(notice.get("in_the_way", ()))
    notice["logins"] = tuple(notice.get("logins", ()))
    return Notice(**_known(Notice._fields, notice))


def _known(fields: tuple[str, ...], values: dict[str, Any]) -> dict[str, Any]:
    return {name: values[name] for name in fields if name in values}
