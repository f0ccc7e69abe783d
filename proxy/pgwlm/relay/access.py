"""Who may come in. No I/O.

The server sees the proxy's address in place of the client's, so pg_hba.conf can no longer tell
clients apart. These rules keep that from letting in anyone whom it would have kept out.
"""

from dataclasses import dataclass, replace
from ipaddress import IPv4Address, IPv6Address, ip_address

from pgwlm.policy.errors import ConfigError
from pgwlm.policy.settings import Network, Settings
from pgwlm.relay.refusal import INVALID_AUTHORIZATION, Refusal
from pgwlm.wire import authentication

# Not all of 127/8: pg_hba.conf's usual lines name just these two, and a service mesh delivers
# other hosts' traffic from addresses such as 127.0.0.6.
_THIS_HOST = (IPv4Address("127.0.0.1"), IPv6Address("::1"))


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_settings(settings: Settings, upstream_requires_tls: bool) -> None:
    """Raises ConfigError for settings that would let nobody in at the listening address."""
    host = settings.listen.host
    if is_loopback(host):
        return
    if not settings.allow_from:
        raise ConfigError(
            f"listen: {host} is open to other hosts, but allow_from lets none of them in. "
            "Name the clients' networks, as in --allow-from 10.0.0.0/8, or listen on 127.0.0.1."
        )
    if upstream_requires_tls and not settings.tls_cert and not settings.allow_plaintext_from:
        raise ConfigError(
            "upstream requires TLS, so clients on other hosts must use it too, but pgwlm has no "
            "certificate. Give --tls-cert and --tls-key, or name the networks that may do without "
            "in allow_plaintext_from."
        )


def needs_password(
    request: bytes, *, client_tls: bool, same_certificate: bool, has_replicas: bool
) -> bool:
    """Whether to ask the client for its password and answer the server's `request` ourselves.

    Never outside TLS. SCRAM binds itself to the certificate that the client saw, and a server
    that offers binding takes a TLS client's doing without as an attack.
    """
    if not client_tls or not authentication.wants_password(request):
        return False
    binds = authentication.SCRAM_PLUS in authentication.mechanisms(request)
    return has_replicas or (binds and not same_certificate)


@dataclass(frozen=True, slots=True)
class Visitor:
    """A client's address under the settings at its arrival. Each check raises Refusal."""

    settings: Settings
    address: IPv4Address | IPv6Address
    is_local: bool

    @classmethod
    def at(cls, host: str, settings: Settings) -> "Visitor":
        parsed = ip_address(host.partition("%")[0])
        address = getattr(parsed, "ipv4_mapped", None) or parsed
        return cls(settings, address, address in _THIS_HOST)

    @property
    def is_balancer(self) -> bool:
        return self._in(self.settings.proxy_protocol_from)

    def on_behalf_of(self, host: str) -> "Visitor":
        """A balancer's own 127.0.0.1 is this host only if the balancer runs here."""
        client = Visitor.at(host, self.settings)
        return replace(client, is_local=client.is_local and self.is_local)

    @property
    def allowed(self) -> bool:
        return self._local_or_in(self.settings.allow_from)

    @property
    def may_be_superuser(self) -> bool:
        return self._local_or_in(self.settings.allow_superuser_from)

    def check_address(self) -> None:
        if not self.allowed:
            raise self._refusal("address", "connections", "allow_from")

    def check_encryption(self, *, client_tls: bool, server_tls: bool) -> None:
        exempt = self._local_or_in(self.settings.allow_plaintext_from)
        if server_tls and not client_tls and not exempt:
            fix = "Use sslmode=require" if self.settings.tls_cert else "Give pgwlm a certificate"
            raise self._refusal("plaintext", "connections without TLS", "allow_plaintext_from", fix)

    def check_passwordless(self, server_host: str | None) -> None:
        """`server_host` is the address that the proxy reached; None for a unix socket."""
        same_route = self.is_local and is_loopback(server_host or "")
        if not same_route and not self._in(self.settings.allow_passwordless_from):
            raise self._refusal(
                "passwordless",
                "logins without a password",
                "allow_passwordless_from",
                "Have pg_hba.conf ask for a password on pgwlm's connections",
            )

    def check_superuser(self, is_superuser: bool) -> None:
        if is_superuser and not self.may_be_superuser:
            raise self._refusal(
                "superuser", "superuser logins", "allow_superuser_from", "Log in as another role"
            )

    def _in(self, networks: tuple[Network, ...]) -> bool:
        return any(self.address in network for network in networks)

    def _local_or_in(self, networks: tuple[Network, ...]) -> bool:
        return self.is_local or self._in(networks)

    def _refusal(self, reason: str, what: str, setting: str, other_fix: str = "") -> Refusal:
        add = f"{other_fix}, or add" if other_fix else "Add"
        return Refusal(
            reason,
            INVALID_AUTHORIZATION,
            f"pgwlm does not allow {what} from {self.address}",
            f"{add} the client's network to pgwlm's {setting}.",
        )
