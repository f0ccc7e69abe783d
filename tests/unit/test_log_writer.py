"""The log's writer, against a pipe that nobody reads at first."""

import logging
import os
import re

import pytest

from pgwlm.cli.log_writer import MAX_PENDING_BYTES, LogWriter


@pytest.mark.parametrize("blocking", [True, False])
def test_every_line_is_either_written_in_order_or_counted_where_it_is_missing(blocking):
    reading, writing = os.pipe()
    os.set_blocking(writing, blocking)
    writer, count = LogWriter(writing), 3000
    for number in range(count):
        writer.handle(logging.makeLogRecord({"msg": f"{number} {'é' * 500}"}))

    expected = size = 0
    with open(reading, "rb") as pipe:
        while expected < count:
            line = pipe.readline()
            if gap := re.match(rb"dropped (\d+) log lines", line):
                expected += int(gap[1])
            else:
                assert line.decode() == f"{expected} {'é' * 500}\n"
                expected, size = expected + 1, size + len(line)
    os.close(writing)
    assert writer.dropped > 0
    assert size < 2 * MAX_PENDING_BYTES
