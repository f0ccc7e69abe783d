"""What a client has sent. Only the reader fills these in."""

from typing import Final

from mypy_extensions import mypyc_attr

from pgwlm.sql.statement import Statement
from pgwlm.wire import messages
from pgwlm.wire.messages import NO_PARAMETERS, NO_TYPES

_NONE: Final[dict[str, str]] = {}


@mypyc_attr(free_list_len=1, acyclic=True)
class Prepared:
    """SQL text as the client sent it, in a Query or a Parse."""

    def __init__(
        self, statement: Statement, text: bytes, types: bytes = NO_TYPES, version: int = 0
    ) -> None:
        self.statement = statement
        self.text = text
        self.types = types  # of its parameters, as on the wire
        self.version = version  # of the session's state when it came
        self.parameters = _NONE  # those that the server reported then, if it was in a Parse
        self.inferred_types: bytes | None = None  # of its parameters, once described
        self.columns: bytes | None = None  # a whole RowDescription; empty if it returns no rows
        self.is_portable = True  # it can be prepared again on another backend
        self.binds = 0

    def server_text(self) -> bytes:
        return self.statement.rewritten or self.text

    def message(self, name: bytes | None, text: bytes) -> bytes:
        """A Parse under that name, or without one a Query."""
        return messages.query(text) if name is None else messages.parse(name, text, self.types)

    def sets_bound_names(self) -> bool:
        """Whether it has parameters that name settings, and sets them all."""
        has_any = bool(self.statement.setting_parameters)
        return has_any and b"current_setting" not in self.text.lower()

    def settle_last_query_calls(self, text: bytes | None) -> None:
        """The server is to get that text; None if the function that it calls is the user's own."""
        self.statement = self.statement.copy()
        if text is None:
            self.statement.last_query_calls = 0
        else:
            self.statement.rewritten = text

    def names_no_system_table(self) -> None:
        """Its names proved to be the user's own, so running it again needs no refresh."""
        self.statement = self.statement.copy()
        self.statement.system_names = ()


class Effects:
    """What a batch's statements do to the session, beyond their results. Most batches have none."""

    def __init__(self) -> None:
        self.begins = False  # before any work
        self.ends_transaction = False
        self.commits = False
        self.controls_transaction = False
        self.changes_schema = False
        self.signals = False
        self.shows_priority = False
        self.cancels: tuple[tuple[int, bytes], ...] = ()
        self.keeps = 0  # see `Statement.keeps`
        self.opening: bytes | None = None  # a BEGIN, or a SET TRANSACTION
        self.resets = False
        self.names_statements = False  # prepared ones, in SQL
        self.deallocates: list[bytes] = []
        self.sets: set[str] = set()
        self.labels: dict[str, str] = {}  # WLM settings that count for the work that follows
        self.closes: set[bytes] = set()


@mypyc_attr(free_list_len=1, acyclic=True)
class Batch:
    """The unit of admission: one Query or FunctionCall, or extended messages up to a Sync."""

    def __init__(self) -> None:
        self.started = False
        self.closed = False  # its last message has been read
        self.simple = False  # that was a Query or a FunctionCall
        self.statements = 0
        self.writes = False
        self.tags: dict[str, str] | None = None
        self.effects: Effects | None = None


@mypyc_attr(free_list_len=1, acyclic=True)
class Request:
    """The part of a batch that is forwarded in one go. Usually that is all of it."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.parts: list[bytes] = []
        self.size = 0
        self.complete = False  # the client may be waiting for an answer, so nothing more is added
        self.replies = 0  # that its extended messages will get
        self.runs = False  # it binds or executes something
        self.awaits_replies = False  # what follows it depends on them, as after a COPY
        self.work: Prepared | None = None  # the first statement that needs a slot
        self.merged: Statement | None = None  # stands for the work, where there is more than one
        self.more_work: list[Prepared] | None = None  # the rest of it
        self.describes = False
        self.bind = b""  # the work's whole Bind message; empty in a Query, or if it is too long
        self.cursor: bytes | None = None  # the portal or cursor that the work opens or continues
        self.resumes = False  # it continues that one
        self.repeatable = True  # sending it a second time would mean the same
        self.commit: Prepared | None = None  # needs no slot, but may fire deferred triggers
        self.reads_system_tables = False
        # Texts whose names may be pgwlm's: their place in `parts`, and the name in their Parse.
        self.rewritable: list[tuple[int, bytes | None, Prepared]] | None = None

    def data(self) -> bytes:
        return self.parts[0] if len(self.parts) == 1 else b"".join(self.parts)

    def parameters(self) -> bytes | None:
        """The formats and values that the work is bound to, if they are known."""
        if self.batch.simple:
            return NO_PARAMETERS
        offsets = messages.bind_offsets(self.bind)
        return self.bind[offsets[0] : offsets[-1]] if offsets else None

    def rewrite(self, texts: list[bytes]) -> None:
        """Replace the texts in `rewritable`."""
        for (index, name, prepared), text in zip(self.rewritable or [], texts, strict=True):
            self.parts[index] = prepared.message(name, text)

    def leave_only(self, rest: list[bytes], replies: int) -> None:
        """The messages before these have gone ahead."""
        self.parts, self.replies = rest, replies

    def fill_cursor(self, name: bytes, declared: Prepared) -> None:
        """Its COMMIT runs that cursor to the end."""
        self.work, self.cursor, self.resumes = declared, name, True
