"""What a reload makes of the file."""

import itertools

import pytest

from pgwlm.cli.configuration import Sources
from pgwlm.policy import document
from pgwlm.policy.errors import ConfigError

HEAD = b'# Our queues\n[[queue]]\nname = "q"\nquery_concurrency = 12\n'
WHOLE = HEAD + b"max_waiting = 30\n"


@pytest.fixture
def reread(tmp_path):
    def run(before, after, flags=None, environ=None):
        sources = Sources(tmp_path / "pgwlm.toml", flags or {}, environ or {})
        sources.path.write_bytes(before)
        in_force = sources.read()
        sources.path.write_bytes(after)
        return sources.read(in_force)

    return run


@pytest.mark.parametrize("caught", [b"", b"\xef\xbb\xbf", b" \r\n", b"# Our queues\n", HEAD[:-2]])
def test_a_file_that_looks_half_written_is_refused(reread, caught):
    with pytest.raises(ConfigError, match=r"pgwlm\.toml: .*half written"):
        reread(WHOLE, caught)


@pytest.mark.parametrize("shorter", [HEAD, HEAD[:-1], WHOLE[:-2], HEAD[:-2] + b"\n"])
def test_a_file_that_was_shortened_on_purpose_is_taken(reread, shorter):
    assert reread(WHOLE, shorter).content == shorter


def test_the_default_policy_can_be_kept_and_gone_back_to(reread):
    default = reread(b"", b"# nothing yet\n").policy
    assert reread(WHOLE, b"auto_wlm = true").policy == default


def test_a_file_that_grows_is_waited_for_but_not_for_ever(monkeypatch):
    monkeypatch.setattr(document, "_QUIET_SECONDS", 0)
    readings = iter([b"", HEAD, WHOLE + b"#", WHOLE + b"#"])
    monkeypatch.setattr(document, "read_file", lambda _: next(readings))
    assert document.read_replacement(None, WHOLE) == WHOLE + b"#"
    readings = (HEAD + b"#" * count for count in itertools.count())
    with pytest.raises(ConfigError, match="still being written"):
        document.read_replacement(None, WHOLE)


def test_an_edit_that_a_flag_or_variable_overrides_is_pointed_out(reread):
    def file(host, cores):
        return f'upstream = "postgresql://u:hunter2@{host}"\ncores = {cores}\nfleet = "a"'.encode()

    flags, environ = {"upstream": "postgresql://one", "fleet": "b"}, {"PGWLM_CORES": "2"}
    first, second = reread(file("one", 2), file("two", 4), flags, environ).policy.warnings
    assert "new upstream has no effect, because --upstream overrides" in first
    assert "hunter2" not in first
    assert "PGWLM_CORES" in second
