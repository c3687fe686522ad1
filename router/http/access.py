"""Who may call what: the keys, the allowed origins, and the rules that stand in for a key."""

from urllib.parse import urlsplit

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvmesh.cluster.config.addresses import ip_address, is_loopback
from kvmesh.cluster.config.serve import ServeConfig
from kvmesh.cluster.config.tenants import key_digest
from kvmesh.cluster.errors import RequestError
from kvmesh.router.http.errors import error_response
from kvmesh.router.http.tenants import Tenants
from kvmesh.router.http.trail import trail

# Names under these cannot be registered, so no stranger can point one at this machine.
_PRIVATE_SUFFIXES = (".localhost", ".internal")
_EXPOSED_HEADERS = (
    "x-kvmesh-group",
    "x-kvmesh-prefill-group",
    "x-kvmesh-request-id",
    "x-request-id",
    "retry-after",
    "*",
)
_ADMIN_PATHS = (
    *("/admin", "/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    *("/update_weights_from_disk", "/update_weights_from_distributed"),
    *("/init_weights_update_group", "/destroy_weights_update_group"),
    *("/sleep", "/wake_up", "/is_sleeping"),
)
# In a request's scope, where no client can put it: it came through Ray, which is trusted.
FROM_HANDLE = "kvmesh.from_handle"
_SET_ADMIN_KEY = "start the server with KVMESH_ADMIN_KEY or --admin-key"


def guard(app: Starlette, config: ServeConfig, tenants: Tenants, public: frozenset[str]) -> None:
    """Put the rules in front of `app`. The paths in `public` need no key.

    Call it last. Other middleware then sees the refusals, and all replies get the CORS headers.
    """
    app.user_middleware.append(Middleware(AccessControl, config, tenants, public))
    if config.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],  # each SDK sends some of its own
            allow_private_network=True,
            expose_headers=_EXPOSED_HEADERS,
        )


def admin_is_closed(config: ServeConfig) -> bool:
    """With no admin key, /admin is open only on a server that has no clients but this machine."""
    return config.admin_key is None and (config.needs_key or not config.on_loopback)


class AccessControl:
    """ASGI middleware. Every path needs a key unless it is in `public`, routed or not."""

    def __init__(
        self, app: ASGIApp, config: ServeConfig, tenants: Tenants, public: frozenset[str]
    ) -> None:
        self._app = app
        self._public = public
        self._local = config.on_loopback
        self._origins = frozenset(config.allowed_origins)
        self._admin_closed = admin_is_closed(config)
        self._tenants = tenants
        self._needs_key = config.needs_key
        # The metrics tell of every tenant.
        self._admin_paths = (*_ADMIN_PATHS, *["/metrics"] * (config.tenants is not None))
        self._own_keys = frozenset(config.key_digests)
        self._admin_key = config.admin_key and key_digest(config.admin_key.get_secret_value())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = route_path(scope)
            if path not in self._public and (refusal := self._refusal(scope, path)):
                response = error_response(path, refusal)
                if refusal.status == 401:
                    response.headers["www-authenticate"] = "Bearer"
                await response(scope, receive, send)
                return
        await self._app(scope, receive, send)

    def _refusal(self, scope: Scope, path: str) -> RequestError | None:
        headers = Headers(scope=scope)
        admin = path.rstrip("/") in self._admin_paths or path.startswith("/admin/")
        if scope.get(FROM_HANDLE) and not (self._needs_key and _offered_keys(headers)):
            trail().account = self._tenants.default
            return None
        if self._admin_key if admin else self._needs_key:
            # Digests are compared, so the time that takes tells nothing of a key.
            for digest in map(key_digest, _offered_keys(headers)):
                if digest == self._admin_key if admin else self._admit(digest):
                    return None
            return RequestError(
                f"The {'admin' if admin else 'API'} key is wrong or missing. "
                "Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'.",
                status=401,
                code="invalid_api_key",
            )
        if not admin:
            trail().account = self._tenants.default
        if admin and (self._admin_closed or not _from_this_machine(scope, headers)):
            closed = path if path == "/metrics" else "/admin"
            return _forbidden(f"{closed} is closed. To open it, {_SET_ADMIN_KEY}")
        if self._local and not _is_private_name(headers.get("host", "")):
            return _forbidden(
                "This local server answers only to localhost and IP addresses. "
                "To lift this rule, start the server with --api-key"
            )
        if not _from_another_site(scope, headers):
            return None
        if admin:
            return _forbidden(f"Web pages of other origins need a key for /admin; {_SET_ADMIN_KEY}")
        if "origin" in headers and self._origins & {"*", headers["origin"]}:
            return None
        return _forbidden("Web pages may call this server only from its --allowed-origins")

    def _admit(self, digest: str) -> bool:
        own = digest in self._own_keys
        trail().account = account = self._tenants.default if own else self._tenants.with_key(digest)
        return account is not None


def route_path(scope: Scope) -> str:
    """The path as the routes see it, without the prefix that Serve mounts the application at."""
    path, prefix = scope["path"], scope.get("root_path", "")
    rest = path.removeprefix(prefix)
    return rest if rest[:1] in ("", "/") else path


def _forbidden(rule: str) -> RequestError:
    return RequestError(f"{rule}.", status=403, code="forbidden")


def _offered_keys(headers: Headers) -> list[str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    offered = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key for each in offered if (key := each.strip())]


def _from_this_machine(scope: Scope, headers: Headers) -> bool:
    """Under `serve run` Ray's HTTP options choose the interface, whatever `host` says."""
    # A reverse proxy on this machine brings other machines' clients.
    relayed = ",".join(headers.getlist("x-forwarded-for") + headers.getlist("x-real-ip"))
    if "forwarded" in headers or not all(map(is_loopback, relayed.replace(",", " ").split())):
        return False
    client, server = scope.get("client"), scope.get("server")
    if not client:
        return True  # a Unix socket
    return is_loopback(client[0]) or bool(server and server[0] == client[0])


def _is_private_name(host_header: str) -> bool:
    """False for a public DNS name, which is what a page uses to rebind itself to 127.0.0.1."""
    try:
        name = (urlsplit(f"//{host_header}").hostname or "").rstrip(".")
    except ValueError:
        return False
    return "." not in name or name.endswith(_PRIVATE_SUFFIXES) or ip_address(name) is not None


def _from_another_site(scope: Scope, headers: Headers) -> bool:
    """Browsers set these headers and pages cannot; other clients send neither."""
    if site := headers.get("sec-fetch-site"):
        followed_link = scope["method"] == "GET" and headers.get("sec-fetch-dest") == "document"
        return site not in ("same-origin", "none") and not followed_link
    origin = headers.get("origin")
    return (
        origin is not None and origin.partition("://")[2].lower() != headers.get("host", "").lower()
    )
