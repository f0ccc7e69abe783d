"""The configuration of a running proxy, and what may replace it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from pgwlm.policy.document import read_file, read_replacement
from pgwlm.policy.errors import ConfigError
from pgwlm.policy.load import load
from pgwlm.policy.model import Policy
from pgwlm.policy.proxy_settings import SETTING_KEYS, overriding
from pgwlm.policy.settings import Settings


class Configuration(NamedTuple):
    settings: Settings
    policy: Policy
    path: Path | None
    content: bytes  # of the file
    in_file: Settings  # with no flag or variable

    def check_file_is_whole(self) -> None:
        """Without parsing it, since it may be meant for a newer release. Raises ConfigError."""
        try:
            if self.path is not None:
                read_replacement(self.path, self.content)
        except ConfigError as problem:
            raise ConfigError(f"{self.path}: {problem}") from None


class Sources(NamedTuple):
    path: Path | None
    flags: Mapping[str, object]
    environ: Mapping[str, str]

    def read(self, in_force: Configuration | None = None) -> Configuration:
        """Raises ConfigError. It may wait for the file's writer, so keep it off the event loop."""
        contents: dict[Path, bytes] = {}

        def read_once(path: Path) -> bytes:
            if path not in contents:
                contents[path] = (
                    read_replacement(path, in_force.content) if in_force else read_file(path)
                )
            return contents[path]

        settings, policy = load(self.path, self.flags, self.environ, read_once)
        path = next(iter(contents), None)
        in_file, _ = load(path, {}, {}, read_once)
        if in_force:
            ignored = self._ignored_edits(in_force.in_file, in_file, settings)
            policy = replace(policy, warnings=(*policy.warnings, *ignored))
        return Configuration(settings, policy, path, b"".join(contents.values()), in_file)

    def _ignored_edits(self, before: Settings, in_file: Settings, used: Settings) -> list[str]:
        return [
            f"the file's new {key} has no effect, because {source[0]} overrides it. "
            f"Stop pgwlm and start it without {source[0]}."
            for key in SETTING_KEYS
            if getattr(in_file, key) not in (getattr(before, key), getattr(used, key))
            and (source := overriding(key, self.flags, self.environ))
        ]
