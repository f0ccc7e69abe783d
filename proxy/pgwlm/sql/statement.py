"""What is known about one SQL text, which may hold several statements."""

from typing import Final

KINDS: Final = (
    "select",
    "insert",
    "update",
    "delete",
    "merge",
    "copy_from",
    "copy_to",
    "create_table_as",
    "alter",
    "analyze",
    "vacuum",
    "ddl",
    "call",
    "explain",
    "execute",
    "declare",
    "fetch",
    "utility",
    "unknown",
)

# Longer text is streamed to the server unread, as a statement about which nothing is known.
MAX_ANALYSED_BYTES: Final = 1 << 20

USE_CACHE: Final = "enable_result_cache_for_session"

# The settings that clients use, and the custom parameters that hold them on the server. Each
# pair has one length, so that rewriting moves no error position.
WLM_SETTINGS: Final = {
    "query_group": "wlm.q_group",
    "wlm_query_slot_count": "wlm.query_slot_count",
    "priority": "wlm.prio",
    "adjustfactor": "wlm.adfactor",
    "adjusttime": "wlm.adtime",
    "serviceclass": "wlm.svcclass",
    USE_CACHE: "wlm.use_result_cache_in_session",
}

# Where a rewritten pg_cancel_backend or pg_terminate_backend notes its argument, and where it
# finds the pids that it must leave to the proxy.
SIGNALLED_PIDS: Final = "wlm.signalled"
RESERVED_PIDS: Final = "wlm.reserved"

# Where a call of pg_last_query_id stands: before the first query of its text, or after it.
BEFORE_QUERY: Final = 1
AFTER_QUERY: Final = 2

# What a statement means for its client's freedom to change backends.
MAY_LINGER: Final = 1  # it may leave something there that the server can report, as LISTEN does
BINDS_BACKEND: Final = 2  # for good, as setseed and pg_backend_pid do
MARKS_BACKEND: Final = 3  # and no reset makes the backend fit for another client, as after LOAD

ANY_SETTING: Final = "*"
ALL_NAMES: Final = b"\0"


class Statement:
    """Shared between texts that differ only in their literals, so never changed once built."""

    def __init__(self) -> None:
        self.kind: str = "utility"  # of the first statement that needs a slot
        self.count: int = 0  # statements that are not empty
        self.fingerprint: int = 0  # 63 bits, the same in every process; ignores literals
        self.needs_slot: bool = False
        self.light: bool = False  # only pings, catalog or WLM tables, and known cheap functions
        self.read: bool = False  # a lone SELECT, COPY TO STDOUT or CREATE TABLE AS, by its words
        self.writes: bool = False  # by its words, it writes or locks rows
        self.spared: bool = False  # holds a COPY FROM, ALTER, ANALYZE or VACUUM, and no other work
        self.is_query: bool = False  # as Redshift counts: no ping, catalog query, DDL or utility
        self.explainable: bool = False  # a lone statement that EXPLAIN accepts
        self.tags: dict[str, str] = {}  # from comments; "tool" and "user" where a tool says so

        # Whether any field below is set: the hot path tests this alone.
        self.special: bool = False
        self.may_copy_in: bool = False
        self.begins: bool = False  # BEGIN comes before the first statement that needs a slot
        self.ends_transaction: bool = False  # any COMMIT, ROLLBACK [TO], RELEASE or the like
        self.commits: bool = False
        self.controls_transaction: bool = False  # also any BEGIN or SAVEPOINT, or a DO or CALL
        self.fires_triggers: bool = False  # deferred ones, by COMMIT or SET CONSTRAINTS
        self.changes_schema: bool = False  # DDL, GRANT, REVOKE, CALL, or a DO that may hold DDL
        self.signals: bool = False  # it calls pg_cancel_backend or its kin, or prepares a call
        self.cancels: tuple[tuple[int, bytes], ...] = ()  # the pid and message of each CANCEL
        self.last_query_calls: int = 0  # BEFORE_QUERY, AFTER_QUERY or both
        self.keeps: int = 0  # or MAY_LINGER, BINDS_BACKEND or MARKS_BACKEND
        self.sets: tuple[str, ...] = ()  # lower case, as the client names them; or ANY_SETTING
        self.leading_settings: dict[str, str] = {}  # WLM settings set before the work; "" resets
        self.using: dict[str, str] = {}  # WLM settings for this text alone, from Ocient's USING
        self.rewritten: bytes | None = None  # the text with WLM settings under their server names
        self.shows_setting: bool = False  # SHOW of a WLM setting: its column needs its name back
        self.shows_priority: bool = False
        self.setting_parameters: tuple[int, ...] = ()  # those that name a setting, counted from 0
        self.cursor: bytes | None = None  # the one that the first DECLARE, FETCH or MOVE names
        self.with_hold: bool = False
        self.closes: tuple[bytes, ...] = ()  # cursors; or ALL_NAMES
        self.deallocates: tuple[bytes, ...] = ()  # by DEALLOCATE, DISCARD or PREPARE; or ALL_NAMES
        self.system_names: tuple[str, ...] = ()  # Redshift's tables and functions that it names

    def copy(self) -> "Statement":
        """Field by field: `copy.copy` takes longer than all the rest of a query's handling."""
        twin = Statement()
        twin.kind = self.kind
        twin.count = self.count
        twin.fingerprint = self.fingerprint
        twin.needs_slot = self.needs_slot
        twin.light = self.light
        twin.read = self.read
        twin.writes = self.writes
        twin.spared = self.spared
        twin.is_query = self.is_query
        twin.explainable = self.explainable
        twin.tags = self.tags
        twin.special = self.special
        twin.may_copy_in = self.may_copy_in
        twin.begins = self.begins
        twin.ends_transaction = self.ends_transaction
        twin.commits = self.commits
        twin.controls_transaction = self.controls_transaction
        twin.fires_triggers = self.fires_triggers
        twin.changes_schema = self.changes_schema
        twin.signals = self.signals
        twin.cancels = self.cancels
        twin.last_query_calls = self.last_query_calls
        twin.keeps = self.keeps
        twin.sets = self.sets
        twin.leading_settings = self.leading_settings
        twin.using = self.using
        twin.rewritten = self.rewritten
        twin.shows_setting = self.shows_setting
        twin.shows_priority = self.shows_priority
        twin.setting_parameters = self.setting_parameters
        twin.cursor = self.cursor
        twin.with_hold = self.with_hold
        twin.closes = self.closes
        twin.deallocates = self.deallocates
        twin.system_names = self.system_names
        return twin


def unknown_statement() -> Statement:
    statement = Statement()
    statement.kind = "unknown"
    statement.count = 1
    statement.needs_slot = statement.is_query = statement.writes = statement.special = True
    statement.may_copy_in = statement.ends_transaction = statement.changes_schema = True
    statement.controls_transaction = True
    statement.sets = (ANY_SETTING,)
    return statement


UNKNOWN: Final = unknown_statement()

# What the catalog says of a statement with `read` set. Each level implies those below it.
UNRESOLVED: Final = -2
USER_FUNCTION: Final = -1  # it may call one, and so may do anything
IMPURE: Final = 0
EFFECT_FREE: Final = 1  # may be cancelled, since no effect can be lost
PLAIN: Final = 2  # and run again
PORTABLE: Final = 3  # gives the same answer on another connection, so on a replica
CACHEABLE: Final = 4  # and at another time, as long as the data stays the same
