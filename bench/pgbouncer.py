"""A throwaway PgBouncer, to compare with."""

import configparser
import shutil
import socket
import subprocess
import time

from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.host import LOOPBACK, SandboxError


def _program():
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    if program is None:
        raise SandboxError("PgBouncer was not found. Run: sudo apt-get install pgbouncer")
    return program


def accepts(settings):
    """Version 1.21 was the first to pool prepared statements."""
    version = subprocess.check_output([_program(), "--version"], text=True).split()[1]
    return "max_prepared_statements" not in settings or int(version.split(".")[1]) >= 21


class PgBouncer:
    """In session mode unless `settings` say otherwise. `users` maps names to passwords."""

    def __init__(self, upstream_port, users, settings=None, *, pools=None):
        """`pools` adds lines to [databases]: a name, and options such as `dbname=x pool_size=2`."""
        self.port = host.free_port()
        self.directory = host.hand_over(host.private_directory())
        self.log_path = self.directory / "pgbouncer.log"
        config_path = self._configure(upstream_port, users, settings or {}, pools or {})
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [_program(), config_path],
                stdout=log,
                stderr=log,
                start_new_session=True,
                **host.unprivileged(),
            )
        self.pid = self.process.pid
        self._janitor = host.Janitor(["kill", "-9", str(self.pid)], ["rm", "-rf", self.directory])
        self._wait_until_listening()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        shutil.rmtree(self.directory, ignore_errors=True)
        self._janitor.dismiss()

    def _configure(self, upstream_port, users, settings, pools):
        users_path = self.directory / "users.txt"
        users_path.write_text("".join(f'"{name}" "{secret}"\n' for name, secret in users.items()))
        config = configparser.ConfigParser(interpolation=None)
        config["databases"] = {
            name: f"host={LOOPBACK} port={upstream_port} {options}"
            for name, options in {"*": "", **pools}.items()
        }
        config["pgbouncer"] = {
            "listen_addr": LOOPBACK,
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "auth_file": host.hand_over(users_path),
            "pool_mode": "session",
            "default_pool_size": 100,
            "max_client_conn": 500,
            "log_connections": 0,
            "log_disconnections": 0,
            **settings,
        }
        path = self.directory / "pgbouncer.ini"
        with path.open("w") as file:
            config.write(file)
        return host.hand_over(path)

    def _wait_until_listening(self):
        deadline = time.monotonic() + 20
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex((LOOPBACK, self.port)) == 0:
                    return
            time.sleep(0.01)
        log = self.log_path.read_text()
        self.close()
        raise SandboxError(f"PgBouncer did not start. Its log:\n{log}")
