"""The client's session state: transaction, settings, prepared statements and cursors.

The server keeps every setting, WLM's own too, so SET LOCAL, savepoints and role defaults need no
imitation. This only tracks when what the proxy has read of them may have gone out of date.
"""

from typing import Final

from pgwlm.session.cursors import Cursors
from pgwlm.session.prepared import PreparedStatements
from pgwlm.session.request import Batch
from pgwlm.session.shared import Shared
from pgwlm.sql.encoding import python_codec
from pgwlm.sql.lexer import dialect_for
from pgwlm.sql.quoting import literal
from pgwlm.sql.statement import ANY_SETTING, WLM_SETTINGS
from pgwlm.wire.messages import IDLE, IN_TRANSACTION
from pgwlm.wlm.query import Client, Query

NO_SETTINGS: Final[dict[str, str]] = {}
# What `load_labels` is given.
LABELS: Final = [*WLM_SETTINGS.values(), "role", "search_path", "client_min_messages"]

_CHANGE_LABELS: Final = frozenset([*WLM_SETTINGS, *LABELS, "session_authorization", ANY_SETTING])
_CHANGE_NO_RESULT: Final = frozenset([*WLM_SETTINGS, *WLM_SETTINGS.values(), "application_name"])
_OF_ONE_TRANSACTION: Final = {
    "transaction_isolation",
    "transaction_read_only",
    "transaction_deferrable",
}


class SessionState:
    def __init__(self, shared: Shared, client: Client, parameters: dict[str, str]) -> None:
        self.client = client
        self.login = client.user
        self.prepared = PreparedStatements()
        self.cursors = Cursors(shared.manager)
        self.encoding = ""
        self.dialect = 0
        self.parameters = parameters  # as the server reports them; replaced on any change
        self.role = ""
        self.own_names: set[str] = set()  # of custom parameters that the proxy has set
        self.changes = 0  # rises whenever any setting may have changed
        self.labels_are_stale = False
        self.version = 0  # rises whenever a result may have come to differ, by a SET or a write
        self.set_version = 0  # the version of the last SET
        self.wrote_at = 0.0
        self.queue_settings: dict[str, str] | None = NO_SETTINGS  # in force; None if not known
        self.transaction_tags: dict[str, str] | None = None
        self.has_snapshot = False  # so that no question can change what its transaction sees
        self.has_changed_schema = False  # in the open transaction
        self.has_written = False  # there, for all that is known
        self.hears_notices = True
        self._shared = shared
        self._scope = ""
        self._first_query: Query | None = None  # of the open transaction
        self._may_have_temp_objects = False
        self._set_in_transaction: set[str] = set()
        self._queue_settings_outside: dict[str, str] | None = NO_SETTINGS  # of any transaction
        self._queue_settings_are_local = False
        self._read_parameters(client.user)

    def name_scope(self) -> str:
        """Equal in sessions where SQL text means the same."""
        if self._may_have_temp_objects:
            # DISCARD counts as a SET here.
            return f"{self._scope} {self.client.told_pid} {self.set_version}"
        return self._scope

    def load_labels(self, rows: list[list[bytes]]) -> None:
        """The values of LABELS, and at login perhaps the user's roles after them."""
        client = self.client
        values = [row[0].decode(self.encoding, "replace") for row in rows]
        self.labels_are_stale = False
        if len(values) >= len(WLM_SETTINGS):
            settings = {name: values[at] for at, name in enumerate(WLM_SETTINGS) if values[at]}
            client.set_settings(settings)
        if len(values) < len(LABELS):  # cut short by an error: keep what was known of the rest
            self._scope = f"unknown {client.told_pid}"
            return
        self.role = values[len(WLM_SETTINGS)]
        names = [client.database, client.user, *values[len(WLM_SETTINGS) : len(LABELS) - 1]]
        self.hears_notices = values[len(LABELS) - 1] not in ("warning", "error")
        self._scope = " ".join([literal(name) for name in names])
        if len(values) > len(LABELS):
            client.set_roles(frozenset(values[len(LABELS) :]))

    def parameter_changed(self, body: bytes) -> None:
        name, _, value = body[:-1].decode(self.encoding, "replace").partition("\0")
        self.parameters = {**self.parameters, name: value}
        self.settings_changed({name})
        self._read_parameters(value if name == "session_authorization" else self.client.user)

    def limits_results(self) -> bool:
        return self._shared.limits_results

    def own_setting(self, name: str) -> None:
        self.own_names.add(name)
        self.changes += 1

    def settings_changed(self, names: set[str]) -> None:
        self.changes += int(not names <= _OF_ONE_TRANSACTION)
        self.labels_are_stale = self.labels_are_stale or not _CHANGE_LABELS.isdisjoint(names)
        if not _CHANGE_NO_RESULT.issuperset(names):
            self.version = self.set_version = self.version + 1
        if ANY_SETTING in names:
            self.put_in_force(None, True)

    def put_in_force(self, settings: dict[str, str] | None, for_session: bool) -> None:
        self.queue_settings = settings
        if for_session:
            self._queue_settings_outside = settings
        else:
            self._queue_settings_are_local = True

    def may_have_written(self, now: float) -> None:
        self.wrote_at, self.has_written = now, True
        self.version += 1

    def add_to_transaction(self, query: Query) -> None:
        if self._first_query is None:
            self._first_query = query
        elif self._first_query is not query:
            query.run.follow(self._first_query)

    def took_snapshot(self) -> None:
        self.has_snapshot = True

    def worked(self, holds_something: bool, in_transaction: bool) -> None:
        self.client.set_mid_work(in_transaction and (self.client.mid_work or holds_something))

    def batch_ended(self, batch: Batch, status: int, went_wrong: bool, now: float) -> None:
        effects, client = batch.effects, self.client
        self.prepared.undo()
        if batch.simple:
            self.prepared.drop_unnamed()
        if effects is not None:
            if effects.deallocates and not (went_wrong and batch.statements == 1):
                self.prepared.deallocated(effects.deallocates, not went_wrong)
            for name in effects.closes:
                self.cursors.close(name, now)
            if effects.sets:
                self._set_in_transaction.update(effects.sets)
                self.settings_changed(effects.sets)
            only_read = client.in_transaction and not (self.has_written or client.mid_work)
            if effects.commits and not only_read:
                self.may_have_written(now)
            if effects.commits or (effects.ends_transaction and effects.begins):
                self._first_query = None  # another transaction may have begun at once
            if effects.changes_schema:
                self._may_have_temp_objects = self.has_changed_schema = True
        if status != IN_TRANSACTION or (effects is not None and effects.ends_transaction):
            self._may_have_reverted(status == IDLE)
        client.set_in_transaction(status != IDLE)
        if status == IDLE:
            self.transaction_tags, self._first_query, self.has_written = None, None, False
            client.set_mid_work(False)
            self.prepared.transaction_ended()
            if self.cursors.parked:
                committed = effects is not None and effects.commits and not went_wrong
                self.cursors.transaction_ended(committed, now)
            self._shared.manager.release_kept_slot(client, now)
        elif batch.tags is not None:
            self.transaction_tags = batch.tags

    def _may_have_reverted(self, transaction_ended: bool) -> None:
        """After an error, or the end of a transaction or a savepoint."""
        self.has_snapshot = False
        if self._set_in_transaction:
            self.settings_changed(self._set_in_transaction)
            if transaction_ended:
                self._set_in_transaction = set()
        if self._queue_settings_are_local:
            self._queue_settings_are_local = not transaction_ended
            self.queue_settings = self._queue_settings_outside if transaction_ended else None
        if self.has_changed_schema:
            self.has_changed_schema = not transaction_ended
            self._shared.schema_changed()

    def _read_parameters(self, user: str) -> None:
        parameters = self.parameters
        client_encoding = parameters.get("client_encoding", "UTF8")
        standard_strings = parameters.get("standard_conforming_strings") != "off"
        self.encoding = python_codec(client_encoding)
        self.dialect = dialect_for(client_encoding, standard_strings)
        superuser = parameters.get("is_superuser") == "on"
        self.client.identify(user, parameters.get("application_name", ""), superuser)
