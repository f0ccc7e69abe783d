"""`statement_text` patterns. Clients choose the text, so the engine must take linear time."""

import re
from collections.abc import Callable
from typing import Final

_LIKE_TOKEN: Final = re.compile(r"\\(.)|.", re.DOTALL)
_LIKE_WILDCARDS: Final = {"%": ".*", "_": "."}
_SPECIAL: Final = frozenset(r"\.+*?()|[]{}^$")


def text_matcher(pattern: str) -> Callable[[str], bool]:
    """Searches without regard to case. Raises ValueError for a pattern that RE2 does not take."""
    import re2  # type: ignore[import-untyped]  # here, as most policies have no pattern

    options = re2.Options()
    options.case_sensitive = options.log_errors = False
    options.dot_nl = options.never_capture = True
    try:
        search = re2.compile(pattern.encode(), options).search
    except re2.error as problem:
        raise ValueError(problem.args[0].decode(errors="replace")) from None
    # In most engines `$` also matches before a last newline, and clients often send one.
    endings = ("", "\n") if "$" in pattern else ("",)
    return lambda text: any(search(text.removesuffix(end).encode()) for end in endings)


def from_like(pattern: str) -> str:
    return rf"\A{_LIKE_TOKEN.sub(_regex_for, pattern)}\z"


def _regex_for(token: re.Match[str]) -> str:
    literal = token[1] or token[0]
    return _LIKE_WILDCARDS.get(token[0]) or (f"\\{literal}" if literal in _SPECIAL else literal)
