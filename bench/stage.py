"""The server that the overhead benchmarks share, and the ways to reach it."""

import subprocess
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import psycopg
import trustme

from bench.measuring import cpu_seconds, interleaved, raise_file_limit
from bench.pgbouncer import PgBouncer
from pgwlm.cli.sandbox import host
from pgwlm.cli.sandbox.cluster import SUPERUSER, Cluster, connection_url
from pgwlm.cli.sandbox.host import LOOPBACK, SandboxError, clean_environment
from pgwlm.cli.sandbox.proxy import CONTROL_DATABASE, CONTROL_ROLE, PGWLM, ProxyProcess, install

USER = "bench"
BYSTANDER = "bystander"  # logs in without a password, so that thousands take little time
GROUP = "benchmarkers"
QUEUE = "measured"
MOST_CONNECTIONS = 2000
OTHER_DATABASE = "other_build"


def rule(name, predicate):
    return f'[[queue.rules]]\nrule_name = "{name}"\npredicate = "{predicate}"\naction = "abort"\n'


def policy(slots="query_concurrency = 200", rules="", before=""):
    """The clients pass a queue that is not theirs, and run under a rule that never fires."""
    other_slots = "query_concurrency = 2" if "query_concurrency" in slots else ""
    return f"""
{before}
[[queue]]
name = "etl"
query_group = ["etl"]
{other_slots}

[[queue]]
name = "{QUEUE}"
user_group = ["{GROUP}"]
{slots}
{rule("too_long", "query_execution_time > 600")}{rules}
[[queue]]
name = "adhoc"
{other_slots}
"""


POLICY = policy()


class Target(NamedTuple):
    """Where a load connects. `pid` is the proxy's, or None for a direct connection."""

    cluster: Cluster
    port: int
    pid: int | None = None
    tls: bool = False
    user: str = USER
    database: str = "postgres"

    @property
    def url(self):
        return connection_url(self.port, self.user, self.database, None) + _sslmode(self.tls)

    def connect(self, **options):
        return psycopg.connect(self.url, password=self.cluster.password, autocommit=True, **options)

    def run(self, program, *arguments, stdin=""):
        done = subprocess.run(
            [self.cluster.bin / program, *map(str, arguments), self.url],
            input=stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=clean_environment() | {"PGPASSWORD": self.cluster.password},
        )
        if done.returncode:
            raise SandboxError(f"{program} failed: {done.stdout.strip()}")
        return done.stdout


class Run(NamedTuple):
    per_second: float
    cpu_per_unit: float


class Stage:
    def __init__(self, cluster, rounds, seconds):
        self.cluster = cluster
        self.rounds = rounds
        self.seconds = seconds
        self.certificate = cluster.directory / "certificate.pem"  # with its key
        trustme.CA().issue_cert(LOOPBACK).private_key_and_cert_chain_pem.write_to_path(
            self.certificate
        )
        host.hand_over(self.certificate).chmod(0o600)
        files = {"ssl_cert_file": self.certificate, "ssl_key_file": self.certificate}
        cluster.configure({"ssl": "on", **files}, [f"host all {BYSTANDER} {LOOPBACK}/32 trust"])
        for role in (USER, BYSTANDER, CONTROL_ROLE):
            cluster.add_login(role)
        cluster.sql(f"CREATE ROLE {GROUP} ROLE {USER}")
        install(cluster)
        # Given the password itself, PgBouncer would derive this again at every login.
        self._secret = cluster.sql(f"SELECT rolpassword FROM pg_authid WHERE rolname = '{USER}'")

    def install_other(self, program):
        """Another build may need another version of the schema."""
        self.cluster.sql(f"CREATE DATABASE {OTHER_DATABASE}")
        upstream = self.cluster.url(SUPERUSER, OTHER_DATABASE)
        command = [program, "install", "--upstream", upstream, "--control-role", CONTROL_ROLE]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def direct(self, tls=False):
        return Target(self.cluster, self.cluster.port, tls=tls)

    @contextmanager
    def pgbouncer(self, settings=None, tls=False):
        settings = {"default_pool_size": 200, **(settings or {})}
        if tls:
            settings |= {f"{leg}_tls_sslmode": "require" for leg in ("client", "server")}
            settings |= {f"client_tls_{part}_file": self.certificate for part in ("cert", "key")}
        with PgBouncer(self.cluster.port, {USER: self._secret}, settings) as bouncer:
            yield Target(self.cluster, bouncer.port, bouncer.pid, tls)

    @contextmanager
    def pgwlm(self, policy=POLICY, tls=False, control_database=CONTROL_DATABASE, program=PGWLM):
        """The target and the process. With `tls`, both legs use it."""
        upstream = self.cluster.url(CONTROL_ROLE, control_database) + _sslmode(tls)
        flags = ("--tls-cert", self.certificate) if tls else ()
        with ProxyProcess(upstream, policy, flags, program=program) as proxy:
            yield Target(self.cluster, proxy.port, proxy.pid, tls), proxy
            if "history is not being stored" in proxy.log():
                raise SandboxError(f"pgwlm was measured with its history off:\n{proxy.log()}")

    def turn(self, load, target):
        before = cpu_seconds(target.pid) if target.pid else 0
        work = load(target, self.seconds)
        spent = cpu_seconds(target.pid) - before if target.pid else 0
        return Run(work.per_second, spent / work.units)

    def turns(self, load, targets):
        """Each target's runs, by name, after a moment's work to fill its caches and pools."""
        for target in targets.values():
            load(target, 0)
        return interleaved(targets, self.rounds, lambda target: self.turn(load, target))


@contextmanager
def set_stage(rounds, seconds, scale):
    raise_file_limit()
    settings = {"shared_buffers": "512MB", "max_connections": MOST_CONNECTIONS + 100}
    with Cluster(settings) as cluster:
        stage = Stage(cluster, rounds, seconds)
        stage.direct().run("pgbench", "-iq", "-s", scale)
        yield stage


@contextmanager
def bystanders(target, count):
    with ExitStack() as stack:
        clients = []
        for _ in range(count):
            clients.append(target._replace(user=BYSTANDER).connect())
            stack.callback(clients[-1].close)
        yield clients


def _sslmode(tls):
    return f"?sslmode={'require' if tls else 'disable'}"
