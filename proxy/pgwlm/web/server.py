"""The HTTP listener and its routes."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

from aiohttp import web

from pgwlm.policy.settings import Address, Settings
from pgwlm.relay.acceptor import bind
from pgwlm.web.access import RESPONSE_HEADERS, Access, Refused
from pgwlm.web.actions import Actions
from pgwlm.web.changes import ChangeApi
from pgwlm.web.console import Console
from pgwlm.web.figures import standard_metrics
from pgwlm.web.metrics import CONTENT_TYPE
from pgwlm.web.parts import Listener, Monitor, Parts, Store
from pgwlm.web.past.routes import Past
from pgwlm.wlm.manager import WorkloadManager

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 4096
_LAST_REQUEST_SECONDS = 0.1


class WebServer:
    def __init__(
        self,
        settings: Settings,
        manager: WorkloadManager,
        listener: Listener,
        monitor: Monitor,
        store: Store,
        rivals: Callable[[], list[str]],
    ) -> None:
        self.address = settings.http  # with the real port, once started
        self.sockets: list[socket.socket] = []
        self._parts = Parts(manager, listener, monitor, store, rivals)
        self._access = Access(settings)
        self.metrics = standard_metrics(self._parts)
        self.reloads = self._parts.reloads  # told by whoever reloads the configuration
        self.metrics.gauge(
            "pgwlm_config_last_reload_successful",
            "0 while the last reload was refused and an older configuration is in force.",
            lambda: not self.reloads.error,
        )
        self.metrics.gauge(
            "pgwlm_other_primaries",
            "Listed hosts that run as primaries of the same cluster, besides the one in use.",
            lambda: len(rivals()),
        )
        self._console = Console(self._parts, self._access)

        app = web.Application(middlewares=[_refusals], client_max_size=MAX_BODY_BYTES)
        app.on_response_prepare.append(_add_headers)
        app.router.add_get("/metrics", self._scrape)
        app.router.add_get("/healthz", _alive)
        app.router.add_get("/readyz", self._ready)
        app.router.add_routes(self._console.routes())
        app.router.add_routes(Actions(manager, self._access).routes())
        app.router.add_routes(Past(self._parts, self._access).routes())
        app.router.add_routes(ChangeApi(manager, store, self._access).routes())
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)

    @property
    def generated_token(self) -> str:
        return self._access.generated_token

    async def start(self, sockets: list[socket.socket], generated_token: str = "") -> None:
        self._access.generated_token = generated_token or self._access.generated_token
        await self._runner.setup()
        await self._serve_on(sockets, self.address)
        self._console.start()
        self._announce_token()

    async def reload(self, settings: Settings) -> None:
        """Raises ConfigError, and changes nothing, if a new address can't be had."""
        if not self.sockets:  # handed over
            return
        old = self._access.settings
        if settings.http != old.http:
            await self._serve_on(await bind(settings.http, "http"), settings.http)
        self._access.settings = settings
        if old.http_token:
            self._announce_token()

    async def hand_over(self) -> None:
        """Another process has the sockets too. Requests that have arrived here are answered."""
        self.sockets = []
        for site in self._runner.sites:
            await site.stop()
        await asyncio.sleep(_LAST_REQUEST_SECONDS)
        await self.close()

    async def close(self) -> None:
        self._console.stop()
        await self._runner.cleanup()

    async def _serve_on(self, sockets: list[socket.socket], address: Address) -> None:
        for old in self._runner.sites:
            await old.stop()
        for each in sockets:
            await web.SockSite(self._runner, each).start()
        self.sockets = sockets
        self.address = Address(address.host, self._runner.addresses[0][1])
        log.info("http on %s", self.address.netloc())

    def _announce_token(self) -> None:
        if self._access.settings.http_token:
            return
        host, port = self.address
        reachable = Address("localhost" if host in ("0.0.0.0", "::") else host, port)
        # A browser keeps the part after # to itself, so the token reaches no access log.
        log.info("console at http://%s/#token=%s", reachable.netloc(), self._access.generated_token)

    async def _scrape(self, request: web.Request) -> web.Response:
        self._access.scraper(request)
        return web.Response(body=await self.metrics.page(), headers={"Content-Type": CONTENT_TYPE})

    async def _ready(self, request: web.Request) -> web.Response:
        parts = self._parts
        cause = parts.monitor.why_unready if parts.listener.accepting else "not accepting clients"
        return web.Response(status=503 if cause else 200, text=f"{cause or 'ready'}\n")


async def _alive(request: web.Request) -> web.Response:
    return web.Response(text="alive\n")


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(RESPONSE_HEADERS)


@web.middleware
async def _refusals(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refused as refusal:
        headers = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
        return web.json_response({"error": str(refusal)}, status=refusal.status, headers=headers)
