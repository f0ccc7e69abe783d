"""Stores each set of roles that a login has once, so that a row needs only its number."""

import time
from hashlib import blake2b
from typing import Final

import asyncpg

from pgwlm.control.store.rows import storable

RENEWAL_SECONDS: Final = 3600.0


class RoleSets:
    """Serves one connection, and ends with it after any failure."""

    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._numbers: dict[tuple[int, frozenset[str]], int] = {}
        self._unstored: list[tuple[int, int, list[str]]] = []
        self._renew_at = 0.0

    def number(self, user_id: int, roles: frozenset[str]) -> int:
        """Call `store` before a row with this number is written."""
        if time.monotonic() >= self._renew_at:
            self._renew_at = time.monotonic() + RENEWAL_SECONDS
            self._numbers = {}
        number = self._numbers.get((user_id, roles))
        if number is None:
            names = storable("\0".join(sorted(roles)), self._codec)
            digest = blake2b(f"{user_id} {names}".encode(), digest_size=8).digest()
            number = self._numbers[user_id, roles] = int.from_bytes(digest, signed=True)
            self._unstored.append((number, user_id, names.split("\0")))
        return number

    async def store(self, connection: asyncpg.Connection) -> None:
        # Sorted, so that two proxies can't deadlock.
        unstored, self._unstored = sorted(self._unstored), []
        if unstored:
            await connection.executemany(
                """
                INSERT INTO wlm.role_sets VALUES ($1, wlm.sysdate(), $2, $3)
                ON CONFLICT (role_set) DO UPDATE SET used_at = excluded.used_at
                """,
                unstored,
            )
