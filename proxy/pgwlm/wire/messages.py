"""Building and reading the messages that the proxy has to understand. The rest pass unread."""

from typing import Final

HEADER: Final = 5  # a tag, then a length that counts itself
MAX_LENGTH: Final = 0x3FFFFFFF  # the server's PQ_LARGE_MESSAGE_LIMIT, rounded up
MAX_NAME: Final = 63  # the server ignores the bytes of a name past these

# From the client.
QUERY: Final = 81
FUNCTION_CALL: Final = 70
PARSE: Final = 80
BIND: Final = 66
DESCRIBE: Final = 68
EXECUTE: Final = 69
CLOSE: Final = 67
FLUSH: Final = 72
SYNC: Final = 83
TERMINATE: Final = 88
COPY_FAIL: Final = 102

# From either side.
COPY_DATA: Final = 100
COPY_DONE: Final = 99

# From the server.
READY_FOR_QUERY: Final = 90
DATA_ROW: Final = 68
ROW_DESCRIPTION: Final = 84
PARAMETER_DESCRIPTION: Final = 116
COMMAND_COMPLETE: Final = 67
EMPTY_QUERY: Final = 73
PORTAL_SUSPENDED: Final = 115
PARSE_COMPLETE: Final = 49
BIND_COMPLETE: Final = 50
CLOSE_COMPLETE: Final = 51
NO_DATA: Final = 110
ERROR: Final = 69
NOTICE: Final = 78
NOTIFICATION: Final = 65
PARAMETER_STATUS: Final = 83
COPY_IN_RESPONSE: Final = 71

# The transaction status in ReadyForQuery.
IDLE: Final = 73
IN_TRANSACTION: Final = 84
FAILED_TRANSACTION: Final = 69

SYNC_MESSAGE: Final = b"S\0\0\0\4"
FLUSH_MESSAGE: Final = b"H\0\0\0\4"
TERMINATE_MESSAGE: Final = b"X\0\0\0\4"
NO_TYPES: Final = b"\0\0"  # of a Parse
NO_PARAMETERS: Final = b"\0\0\0\0"  # of a Bind: no formats and no values

QUERY_CANCELED: Final = "57014"
ADMIN_SHUTDOWN: Final = "57P01"
PROTOCOL_VIOLATION: Final = "08P01"
TOO_MANY_CONNECTIONS: Final = "53300"


class ProtocolError(Exception):
    """The peer sent bytes that are not PostgreSQL's protocol."""


def int16_at(data: bytes, at: int) -> int:
    return data[at] << 8 | data[at + 1]


def int32_at(data: bytes, at: int) -> int:
    """Unsigned."""
    return data[at] << 24 | data[at + 1] << 16 | data[at + 2] << 8 | data[at + 3]


def message(tag: bytes, body: bytes = b"") -> bytes:
    return tag + (len(body) + 4).to_bytes(4, "big") + body


def query(sql: bytes) -> bytes:
    return message(b"Q", sql + b"\0")


def parse(name: bytes, sql: bytes, types: bytes = NO_TYPES) -> bytes:
    """`types` is the count and the OIDs, as they go on the wire."""
    return message(b"P", name + b"\0" + sql + b"\0" + types)


def bind(portal: bytes, statement: bytes, parameters: bytes = NO_PARAMETERS) -> bytes:
    """Asks for text results. `parameters` is the formats and the values, as on the wire."""
    return message(b"B", portal + b"\0" + statement + b"\0" + parameters + b"\0\0")


def execute(portal: bytes) -> bytes:
    return message(b"E", portal + b"\0\0\0\0\0")


def describe_statement(name: bytes) -> bytes:
    return message(b"D", b"S" + name + b"\0")


def close_statement(name: bytes) -> bytes:
    return message(b"C", b"S" + name + b"\0")


def close_portal(name: bytes) -> bytes:
    return message(b"C", b"P" + name + b"\0")


def ready_for_query(status: int) -> bytes:
    return message(b"Z", bytes([status]))


def error_response(
    sqlstate: str,
    text: str,
    detail: str = "",
    hint: str = "",
    severity: str = "ERROR",
    encoding: str = "utf-8",
    routine: str = "",
) -> bytes:
    fields = {"S": severity, "V": severity, "C": sqlstate, "M": text, "D": detail, "H": hint}
    return message(b"E", _fields({**fields, "R": routine}, encoding))


def notice_response(text: str, encoding: str = "utf-8") -> bytes:
    return message(b"N", _fields({"S": "NOTICE", "V": "NOTICE", "C": "00000", "M": text}, encoding))


def _fields(fields: dict[str, str], encoding: str) -> bytes:
    text = "".join(code + value.replace("\0", "") + "\0" for code, value in fields.items() if value)
    return text.encode(encoding, "replace") + b"\0"


def error_fields(body: bytes) -> dict[str, bytes]:
    """The fields of an ErrorResponse or NoticeResponse, by their one-letter codes."""
    return {chr(field[0]): field[1:] for field in body.split(b"\0") if field}


def row_values(body: bytes) -> list[bytes]:
    """The columns of a DataRow. NULL reads as empty."""
    values: list[bytes] = []
    at = 2
    for _ in range(int16_at(body, 0)):
        size = _value_size(body, at)
        values.append(body[at + 4 : at + 4 + size])
        at += 4 + size
    return values


def bind_offsets(bind_message: bytes) -> list[int]:
    """Where a Bind's formats start, where each value's length does, and where the values end.

    Empty if the message is malformed.
    """
    try:
        start = bind_message.index(0, bind_message.index(0, HEADER) + 1) + 1
        at = start + 2 + 2 * int16_at(bind_message, start)
        offsets = [start, at + 2]
        for _ in range(int16_at(bind_message, at)):
            offsets.append(offsets[-1] + 4 + _value_size(bind_message, offsets[-1]))
    except (ValueError, IndexError):
        return []
    return offsets if offsets[-1] <= len(bind_message) else []


def _value_size(data: bytes, at: int) -> int:
    size = int32_at(data, at)
    return 0 if size == 0xFFFFFFFF else size


def split(data: bytes) -> list[bytes]:
    """The messages in it. The last may be cut short."""
    parts: list[bytes] = []
    at = 0
    while at + HEADER <= len(data):
        parts.append(data[at : at + 1 + int32_at(data, at + 1)])
        at += len(parts[-1])
    return parts


def text_parameters(values: list[bytes]) -> bytes:
    """For `bind`."""
    sized = [len(value).to_bytes(4, "big") + value for value in values]
    return b"\0\0" + len(values).to_bytes(2, "big") + b"".join(sized)
