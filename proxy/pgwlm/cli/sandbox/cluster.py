"""A PostgreSQL server in a temporary directory, on a free loopback port."""

import secrets
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self
from urllib.parse import quote

from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.host import LOOPBACK, SandboxError
from pgwlm.sql.quoting import identifier, literal

SUPERUSER = "postgres"

_SETTINGS = {
    "listen_addresses": LOOPBACK,
    "fsync": "off",
    "full_page_writes": "off",
    "max_connections": 200,
    "password_encryption": "scram-sha-256",
    "wal_keep_size": "64MB",
    "wal_retrieve_retry_interval": "200ms",
}
# Only the server's own account can reach its socket, which is in a private directory.
_LOCAL_HBA = (f"local all {SUPERUSER} trust", f"local replication {SUPERUSER} trust")
_TCP_HBA = tuple(f"host {name} all {LOOPBACK}/32 scram-sha-256" for name in ("all", "replication"))


def connection_url(port: int, user: str, database: str, password: str | None) -> str:
    login = quote(user, safe="") + (f":{quote(password, safe='')}" if password else "")
    return f"postgresql://{login}@{LOOPBACK}:{port}/{quote(database, safe='')}"


class Cluster:
    """Running once made, and gone after `close` or when this process ends.

    `hba` lines go before the default ones, which ask every TCP client for SCRAM. A
    `template` is a stopped cluster with the same password, which is quicker to copy than initdb is.
    """

    def __init__(
        self,
        settings: Mapping[str, object] | None = None,
        hba: Sequence[str] = (),
        *,
        password: str | None = None,
        bin_dir: Path | None = None,
        primary: "Cluster | None" = None,
        template: "Cluster | None" = None,
    ) -> None:
        self.bin = bin_dir or host.postgres_bin()
        self.password = password or secrets.token_urlsafe(12)
        self.directory = host.hand_over(host.private_directory())
        self.data = self.directory / "data"
        self.log_path = self.directory / "server.log"
        self._janitor = host.Janitor(
            [self.bin / "pg_ctl", "stop", "-D", self.data, "-m", "immediate"],
            ["rm", "-rf", self.directory],
            **host.unprivileged(),
        )
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._create(primary, template)
            self.version = int((self.data / "PG_VERSION").read_text())
            self.port = host.free_port()  # as late as can be, since nothing reserves it
            own = {"port": self.port, "unix_socket_directories": self.directory}
            self._append_settings({**({} if primary else _SETTINGS), **own, **(settings or {})})
            self._write_hba(hba)
            self.start()
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._janitor.run()
        # The server's account may empty the directory, yet not remove it from its parent.
        shutil.rmtree(self.directory, ignore_errors=True)

    def start(self) -> None:
        try:
            self._run("pg_ctl", "start", "-D", self.data, "-l", self.log_path)
        except SandboxError as error:
            raise SandboxError(f"{error}\n{self.log()}") from None

    def stop(self, mode: str = "fast") -> None:
        self._run("pg_ctl", "stop", "-D", self.data, "-m", mode)

    def restart(self, mode: str = "fast") -> None:
        self.stop(mode)
        self.start()

    def configure(
        self, settings: Mapping[str, object] | None = None, hba: Sequence[str] | None = None
    ) -> None:
        """Adds settings, replaces the extra pg_hba lines, and has the server read them again."""
        self._append_settings(settings or {})
        if hba is not None:
            self._write_hba(hba)
        self._run("pg_ctl", "reload", "-D", self.data)

    def replica(self, settings: Mapping[str, object] | None = None) -> "Cluster":
        """A streaming replica, which the caller closes."""
        return Cluster(settings, password=self.password, bin_dir=self.bin, primary=self)

    def url(
        self, user: str = SUPERUSER, database: str = "postgres", password: str | None = None
    ) -> str:
        return connection_url(self.port, user, database, password or self.password)

    def add_login(self, name: str) -> None:
        """An ordinary role with the cluster's password, which may create tables in `postgres`."""
        role = identifier(name)
        self.sql(
            f"CREATE ROLE {role} LOGIN PASSWORD {literal(self.password)};"
            f"GRANT CREATE ON SCHEMA public TO {role}"
        )

    def sql(self, script: str, database: str = "postgres") -> str:
        """Runs a psql script as the superuser, and returns its rows as bare text."""
        options = ("-XqAt", "-v", "ON_ERROR_STOP=1", "-d", database)
        return self._run("psql", *self._local_login(), *options, stdin=script).strip()

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def _create(self, primary: "Cluster | None", template: "Cluster | None") -> None:
        if template is not None:
            subprocess.run(["cp", "-Rp", template.data, self.data], check=True)
        elif primary is None:
            password_file = self.directory / "password"
            password_file.write_text(self.password, encoding="utf-8")
            login = (
                "-U",
                SUPERUSER,
                "--auth=scram-sha-256",
                "--pwfile",
                host.hand_over(password_file),
            )
            self._run("initdb", "-D", self.data, "--no-sync", "-E", "UTF8", "--locale=C", *login)
        else:
            options = ("--write-recovery-conf", "--checkpoint=fast", "--no-sync", "-D")
            self._run("pg_basebackup", *primary._local_login(), *options, self.data)

    def _local_login(self) -> tuple[str, ...]:
        return ("-h", str(self.directory), "-p", str(self.port), "-U", SUPERUSER)

    def _append_settings(self, settings: Mapping[str, object]) -> None:
        with (self.data / "postgresql.conf").open("a") as file:
            for name, value in settings.items():
                text = str(value).replace("\\", "\\\\").replace("'", "''")
                file.write(f"{name} = '{text}'\n")

    def _write_hba(self, lines: Sequence[str]) -> None:
        (self.data / "pg_hba.conf").write_text("\n".join([*_LOCAL_HBA, *lines, *_TCP_HBA, ""]))

    def _run(self, program: str, *arguments: str | Path, stdin: str = "") -> str:
        try:
            done: subprocess.CompletedProcess[str] = subprocess.run(
                [self.bin / program, *arguments],
                input=stdin,
                capture_output=True,
                encoding="utf-8",
                env=host.clean_environment() | {"LC_ALL": "C", "PGCLIENTENCODING": "UTF8"},
                **host.unprivileged(),
            )
        except OSError as error:
            raise SandboxError(
                f"Cannot run {self.bin / program}: {error.strerror}. "
                "Set PGWLM_PG_BIN to a PostgreSQL installation that every user may read."
            ) from None
        if done.returncode:
            raise SandboxError(f"{program} failed: {done.stderr.strip()}")
        return done.stdout
