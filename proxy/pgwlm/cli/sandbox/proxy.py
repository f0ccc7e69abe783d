"""`pgwlm serve` as a child process, on free ports."""

import re
import shutil
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Self

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.cluster import SUPERUSER, Cluster, connection_url
from pgwlm.cli.sandbox.host import LOOPBACK, SandboxError

PGWLM = (sys.executable, "-m", "pgwlm")
CONTROL_ROLE = "wlm_control"
CONTROL_DATABASE = "pgwlm"

# A web proxy named in the environment could not reach this machine's loopback.
DIRECT_HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def install(cluster: Cluster, database: str = CONTROL_DATABASE) -> str:
    """Creates schema wlm for CONTROL_ROLE, a login that exists, and returns that role's URL."""
    upstream = connection_url(cluster.port, SUPERUSER, database, None)
    shared = [] if database == CONTROL_DATABASE else ["--shared-database"]
    done = subprocess.run(
        [*PGWLM, "install", "--upstream", upstream, "--control-role", CONTROL_ROLE, *shared],
        capture_output=True,
        text=True,
        env=host.clean_environment() | {"PGPASSWORD": cluster.password},
    )
    if done.returncode:
        raise SandboxError(f"pgwlm install failed: {done.stderr.strip()}")
    return cluster.url(CONTROL_ROLE, database)


class ProxyProcess:
    """Accepting clients once made, and gone after `close` or when this process ends."""

    def __init__(
        self,
        upstream: str,
        policy: str = "",
        flags: Sequence[object] = (),
        *,
        env: Mapping[str, str] | None = None,
        suffix: str = ".toml",
        program: Sequence[str] = PGWLM,
    ) -> None:
        self.directory = host.private_directory()
        self.config_path = self.directory / f"pgwlm{suffix}"
        self.log_path = self.directory / "pgwlm.log"
        self.config_path.write_text(policy, encoding="utf-8")
        # In the environment, the password stays out of `ps` and the caller's flags still win.
        ours = {
            "PGWLM_UPSTREAM": upstream,
            "PGWLM_LISTEN": f"{LOOPBACK}:0",
            "PGWLM_HTTP": f"{LOOPBACK}:0",
        }
        config = ["--config", str(self.config_path)] if policy else []
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*program, "serve", *config, *map(str, flags)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**host.clean_environment(), **ours, **(env or {})},
                start_new_session=True,
            )
        self.pid = self.process.pid
        self._janitor = host.Janitor(["kill", "-9", str(self.pid)], ["rm", "-rf", self.directory])
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self.port = int(self.wait_for_log(r"listening on \S+:(\d+)")[1])
            self.http_port = int(self.wait_for_log(r"http on \S+:(\d+)")[1])
            on_failure.pop_all()
        self.http_url = f"http://{LOOPBACK}:{self.http_port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop(self, timeout: float = 30.0) -> int:
        """Drains the proxy, kills it if that takes too long, and returns its exit status."""
        self.process.terminate()
        try:
            return self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            return self.process.wait()

    def close(self) -> None:
        self.stop(timeout=3.0)
        shutil.rmtree(self.directory, ignore_errors=True)
        self._janitor.dismiss()

    def log(self) -> str:
        return self.log_path.read_text(encoding="utf-8", errors="replace")

    def wait_for_log(self, pattern: str, timeout: float = 30.0, start: int = 0) -> re.Match[str]:
        """The first match of a regular expression in `log()[start:]`."""
        deadline = time.monotonic() + timeout
        while True:
            over = self.process.poll() is not None or time.monotonic() > deadline
            log = self.log()
            if match := re.search(pattern, log[start:]):
                return match
            if over:
                raise SandboxError(f"pgwlm did not log {pattern!r}. Its log:\n{log}")
            time.sleep(0.01)

    def samples(self) -> list[Sample]:
        with DIRECT_HTTP.open(f"{self.http_url}/metrics", timeout=20) as response:
            families = text_string_to_metric_families(response.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, /, **labels: str) -> float:
        """The sum of the samples that have this name and these labels; 0 if there is none."""
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == name and labels.items() <= sample.labels.items()
        )
