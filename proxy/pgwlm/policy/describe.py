"""The policy as plain data, for `pgwlm check --json` and the console."""

from dataclasses import asdict
from typing import Any

from pgwlm.policy.model import Policy


def describe(policy: Policy) -> dict[str, Any]:
    """Keys and units are the model's: seconds, bytes, and Redshift's units in predicates."""
    described: dict[str, Any] = _plain(asdict(policy))
    del described["basis"]
    for queue in described["queues"]:
        del queue["cache_zeros"]
        queue["selectors"] = [
            {key: wanted for key, wanted in selector.items() if wanted}
            for selector in queue["selectors"]
        ]
    return described


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
