"""From a file to a table in the TOML layout, whichever format the file is in."""

import json
import re
import time
import tomllib
from pathlib import Path
from typing import Final

from pgwlm.policy import redshift
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.table import Table
from pgwlm.policy.values import MB

MAX_FILE_BYTES: Final = MB
_QUIET_SECONDS: Final = 0.1  # a file that has not changed for this long is taken to be finished
_MOST_READINGS: Final = 20

# No TOML document starts like this, so a pipe or a `.conf` file needs no extension.
_JSON_START: Final = re.compile(rb"(\xef\xbb\xbf)?\s*(\{|\[\s*[{\]])")
_SAYS_SOMETHING: Final = re.compile(rb"^(?>\xef\xbb\xbf)?+[ \t]*+[^#\s]", re.MULTILINE)
_UNQUOTED: Final = ("Invalid value", "Expected newline")  # how tomllib meets a bare word, or 5s
_QUOTE_IT: Final = '. Words, and numbers with a unit, need quotes, as in "adhoc" or "5s"'


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as problem:
        raise ConfigError(
            f"can't be read: {problem.strerror}. Check the path, and that this user may read it"
        ) from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"larger than the limit of {MAX_FILE_BYTES // MB} MB for a configuration")
    return data


def read_replacement(path: Path, in_force: bytes) -> bytes:
    """For a reload, which may catch the file while it is being written."""
    data = read_file(path)
    for _ in range(_MOST_READINGS):
        if data == in_force:
            return data
        time.sleep(_QUIET_SECONDS)
        earlier, data = data, read_file(path)
        if data == earlier:
            break
    else:
        raise ConfigError("it is still being written; reload once it is finished")
    if _SAYS_SOMETHING.search(in_force) and not _SAYS_SOMETHING.search(data):
        raise ConfigError(
            "it is empty, or holds only comments, so it may be half written. Reload once it is "
            "finished. To go back to the default policy, write the one line: auto_wlm = true"
        )
    rest_of_line, _, later_lines = in_force[len(data) :].partition(b"\n")
    mid_line = rest_of_line.strip() and not data.endswith(b"\n")
    if in_force.startswith(data) and mid_line and later_lines.strip():
        raise ConfigError(
            "it stops in the middle of one of its former lines, so it may be half written. "
            "Reload once it is finished. If it is, end it with a line break"
        )
    return data


def parse_document(path: Path, data: bytes, warnings: list[str]) -> tuple[Table, bool]:
    """The top-level table, and whether the file is Redshift's JSON."""
    if not data.strip():
        warnings.append("the file is empty, so the default policy applies")

    is_json = path.suffix.lower() == ".json" or _JSON_START.match(data)
    try:
        if is_json:
            return redshift.translate(redshift.parse_json(data), warnings), True
        return Table(tomllib.loads(data.decode("utf-8-sig")), "", warnings), False
    except UnicodeDecodeError as problem:
        line = data.count(b"\n", 0, problem.start) + 1
        raise ConfigError(f"line {line} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as problem:
        place = f"line {problem.lineno}, column {problem.colno}"
        raise ConfigError(f"not valid JSON: {problem.msg} (at {place})") from None
    except ValueError as problem:
        fix = _QUOTE_IT if str(problem).startswith(_UNQUOTED) else ""
        raise ConfigError(f"not valid {'JSON' if is_json else 'TOML'}: {problem}{fix}") from None
    except RecursionError:
        raise ConfigError("nested too deeply to be a configuration") from None
