"""Reading the settings that routing depends on, which the server keeps as custom parameters."""

from typing import Final

from pgwlm.session.state import LABELS
from pgwlm.session.steps.asking import Context, ask, guarded, statement
from pgwlm.session.waiting import Step
from pgwlm.sql.statement import SIGNALLED_PIDS, WLM_SETTINGS
from pgwlm.wire import messages

READ_BACK: Final = b"".join([statement(f"SHOW {name}".encode()) for name in LABELS])

# RESET defines a custom parameter, and keeps any default that the role or the client gave it.
_DEFINE: Final = "".join([f"RESET {name};" for name in [*WLM_SETTINGS.values(), SIGNALLED_PIDS]])
_SHOW: Final = "".join([f"SHOW {name};" for name in LABELS])
# Tells one server from another behind one address. No setting changes how a numeric is written.
SERVER: Final = "EXTRACT(epoch FROM pg_catalog.pg_postmaster_start_time())"
# Backends are alike only if these were. A role or database that is made anew has another OID.
# Hashed, as the client's encoding may be unable to spell them. Operators and casts would cost a
# new backend more catalog lookups.
_DEFAULTS: Final = f"""
SELECT {SERVER}, usesysid, datid, ARRAY(SELECT pg_catalog.hash_record_extended(s, '0')
    FROM pg_catalog.pg_db_role_setting s
    WHERE (pg_catalog.oideq(setrole, usesysid) OR pg_catalog.oideq(setrole, '0'))
    AND (pg_catalog.oideq(setdatabase, datid) OR pg_catalog.oideq(setdatabase, '0')))
FROM pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid());"""
# Under a role's default of SERIALIZABLE, the snapshot could wait, or be refused on a standby.
_START: Final = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED;" + _DEFINE
# For a backend that the proxy opens itself. The row begins with SERVER.
AT_OPENING: Final = (_START + _DEFAULTS).encode()
# From version 16 on, whoever creates a role is granted it, only to administer it.
_OWN_ROLES: Final = """
WITH RECURSIVE held(id) AS (
    SELECT oid FROM pg_catalog.pg_roles WHERE rolname OPERATOR(pg_catalog.=) SESSION_USER
    UNION SELECT roleid FROM pg_catalog.pg_auth_members m, held
    WHERE member OPERATOR(pg_catalog.=) id AND NOT pg_catalog.to_jsonb(m)
        OPERATOR(pg_catalog.@>) '{"inherit_option": false, "set_option": false}'
) SELECT pg_catalog.pg_get_userbyid(id) FROM held"""


def read_at_login(context: Context) -> Step[list[bytes]]:
    """Returns its defaults. A simple Query is safe here, as the client has prepared nothing yet."""
    known = context.manager.knows_roles_of(context.state.login, context.clock())
    moves = context.shared.pools.mode != "session"
    sql = _START + (_DEFAULTS if moves else f"SELECT {SERVER};") + _SHOW
    sql += "" if known else _OWN_ROLES
    answer = yield from ask(context.backend, messages.query(sql.encode()))
    if answer.rows:
        context.waker.link.reached(answer.rows[0][0].decode())
    context.state.load_labels(answer.rows[1:])
    return answer.rows[0] if moves and answer.rows else []


def read_back(context: Context) -> Step[None]:
    """This fails part-way if the client's encoding cannot spell one of the values."""
    answer = yield from guarded(context.backend, READ_BACK)
    context.state.load_labels(answer.rows)


def client_column_name(row_description: bytes) -> bytes | None:
    """Give SHOW's column the name that the client asked for."""
    for name, stored in WLM_SETTINGS.items():
        if row_description.startswith(stored.encode() + b"\0", messages.HEADER + 2):
            return row_description.replace(stored.encode(), name.encode(), 1)
    return None
