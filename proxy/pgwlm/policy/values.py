"""Readers of single values, as files, variables and flags spell them.

Each raises ValueError with what was expected; the caller adds the place.
"""

import math
import re
from collections.abc import Callable, Mapping
from typing import Final, TypeVar

from pgwlm.policy.errors import quoted, unknown
from pgwlm.policy.model import HIGHEST_SETTABLE_PRIORITY, PRIORITIES

T = TypeVar("T")
Reader = Callable[[object], T]

MB: Final = 1 << 20

_SECONDS: Final = {
    unit: length
    for units, length in (
        ("ms millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hour hours", 3600),
        ("d day days", 86400),
    )
    for unit in units.split()
}
# Multiples of 1024, as in postgresql.conf.
_BYTES: Final = {"b": 1, "bytes": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix in ("", "b", "i", "ib")
}
_BOOLEANS: Final = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(
    ("false", "off", "no", "0"), False
)
_QUANTITY: Final = re.compile(
    r"([+-]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+(?:_\d+)*|(?=\.))(?:\.\d+)?(?:e[+-]?\d+)?)\s*([a-z%]*)"
)
_UNPRINTABLE: Final = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_LARGEST: Final = 1e18


def _expected(what: str, value: object) -> ValueError:
    return ValueError(f"expected {what}, not {quoted(value)}")


def split_unit(value: object) -> tuple[float, str]:
    """The number and its lower-case unit ("" for none). The number is NaN if there is none."""
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if match is None:
        return math.nan, ""
    return float(match[1].replace(",", "") or "nan"), match[2]


def _quantity(value: object, units: Mapping[str, float], bare: float, what: str) -> float:
    amount, unit = split_unit(value)
    amount *= units.get(unit, math.nan) if unit else bare
    if not 0 <= amount <= _LARGEST:
        raise _expected(what, value)
    return amount


def number(value: object) -> float:
    return _quantity(value, {}, 1, "a number, 0 or more")


def percent(value: object) -> float:
    return _quantity(value, {"%": 1}, 1, 'a percentage such as 25 or "25%"')


def share(value: object) -> float:
    if not 0 < (amount := percent(value)) <= 100:
        raise _expected("a percentage above 0 and up to 100", value)
    return amount


def seconds(value: object) -> float:
    return _quantity(value, _SECONDS, 1, 'seconds, or a duration such as "500ms", "5s" or "2min"')


def milliseconds(value: object) -> float:
    """In seconds, from a value whose bare numbers are Redshift's milliseconds."""
    return _quantity(value, _SECONDS, 0.001, 'milliseconds, or a duration such as "5s" or "2min"')


def days(value: object) -> float:
    day = _SECONDS["d"]
    return _quantity(value, _SECONDS, day, 'days, or a duration such as "12h"') / day


def size(value: object) -> int:
    return round(_quantity(value, _BYTES, 1, 'bytes, or a size such as "64MB" or "2GB"'))


def megabytes(value: object) -> float:
    return _quantity(value, _BYTES, MB, 'megabytes, or a size such as "64MB" or "2GB"') / MB


def whole(least: int, most: int = 1_000_000) -> Reader[int]:
    def read(value: object) -> int:
        amount, unit = split_unit(value)
        if unit or not least <= amount <= most or not amount.is_integer():
            raise _expected(f"a whole number from {least} to {most:,}", value)
        return int(amount)

    return read


def at_least(read: Reader[float], least: str) -> Reader[float]:
    def read_bounded(value: object) -> float:
        amount = read(value)
        if amount < read(least):
            raise _expected(f'at least "{least}"', value)
        return amount

    return read_bounded


def large_size(value: object) -> int:
    """A total, where a small bare number is surely a missing unit."""
    return int(at_least(size, "1MB")(value))


def or_unlimited(read: Reader[T], unlimited: T) -> Reader[T]:
    """Adds "unlimited", and Ocient's -1 for the same."""
    return lambda value: (
        unlimited if says_unlimited(value) or split_unit(value) == (-1, "") else read(value)
    )


def says_unlimited(value: object) -> bool:
    return str(value).strip().lower() == "unlimited"


def fingerprint(value: object) -> str:
    digits = str(value).strip()
    if not re.fullmatch("[0-9]{1,19}", digits) or not 0 < int(digits) < 1 << 63:
        raise _expected("a fingerprint, in all its digits as svv_wlm_query_history has it", value)
    return str(int(digits))


def boolean(value: object) -> bool:
    answer = _BOOLEANS.get(str(value).strip().lower().removesuffix(".0"))
    if answer is None:
        raise _expected("true or false", value)
    return answer


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise _expected("text", value)
    word = str(value).strip()
    if not word or _UNPRINTABLE.search(word):
        raise _expected("one line of printable text", value)
    return word


def label(longest: int) -> Reader[str]:
    def read(value: object) -> str:
        if len(word := text(value)) > longest:
            raise _expected(f"at most {longest} characters", value)
        return word

    return read


def items(value: object) -> list[object]:
    """A list, which may be written as its only item."""
    return list(value) if isinstance(value, list | tuple) else [value]


def names(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(text(item) for item in items(value) if item != ""))


def choice(what: str, *options: T) -> Reader[T]:
    by_name = {str(option): option for option in options}

    def read(value: object) -> T:
        word = str(value).strip().lower()
        if word not in by_name:
            raise ValueError(unknown(what, value, by_name))
        return by_name[word]

    return read


def any_priority(value: object) -> float:
    if isinstance(value, str) and math.isnan(split_unit(value)[0]):
        return PRIORITIES[choice("priority", *PRIORITIES)(value)]
    return number(value)


def priority_bound(value: object) -> float:
    level = any_priority(value)
    if level > HIGHEST_SETTABLE_PRIORITY:
        raise ValueError(
            f"use lowest to highest, or a number up to {HIGHEST_SETTABLE_PRIORITY:g}; only a "
            "superuser's change_query_priority() and its kin go higher"
        )
    return level


def priority(value: object) -> float:
    if not (level := priority_bound(value)):
        raise _expected("a priority name or a number above 0", value)
    return level
