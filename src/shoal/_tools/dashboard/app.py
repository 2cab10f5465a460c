"""The dashboard's web server: its pages, which only read, and the job API beside them."""

import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from string import Template

import msgspec
import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import Receive, Scope, Send

from shoal._core.protocol.questions import Ask
from shoal._runtime.net.node_folder import Site
from shoal._state import prometheus
from shoal._state.attempts import TaskEventCache
from shoal._state.reader import StateReader
from shoal._tools.dashboard.guard import Guard
from shoal._tools.dashboard.job_api.routes import JobApi, is_for_job_api
from shoal._tools.dashboard.sampler import Sampler
from shoal._tools.dashboard.views import (
    accounts,
    actors,
    autoscaler,
    events,
    frame,
    groups,
    jobs,
    logs,
    nodes,
    objects,
    overview,
    stacks,
    tasks,
    timeline,
    waiting,
)
from shoal._tools.dashboard.views.base import View
from shoal.exceptions import RayError

_STATIC = Path(__file__).with_name("static")
_PUBLIC = ("/static/style.css", "/static/icon.svg")  # The page that asks for the token uses them.
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_VIEWS: dict[str, View] = {
    **accounts.VIEWS,
    **actors.VIEWS,
    **autoscaler.VIEWS,
    **events.VIEWS,
    **frame.VIEWS,
    **groups.VIEWS,
    **jobs.VIEWS,
    **logs.VIEWS,
    **nodes.VIEWS,
    **objects.VIEWS,
    **stacks.VIEWS,
    **tasks.VIEWS,
    **timeline.VIEWS,
    **waiting.VIEWS,
}


def dashboard_server(guard: Guard, site: Site, ask: Ask, sampler: Sampler) -> uvicorn.Server:
    pages, job_api = _Pages(guard, ask, sampler).app, JobApi(guard, site)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        is_for_pages = scope["type"] == "http" and not is_for_job_api(scope)
        await (pages if is_for_pages else job_api)(scope, receive, send)

    config = uvicorn.Config(
        app,
        log_level="error",
        access_log=False,
        lifespan="off",
        proxy_headers=False,
        ws_ping_timeout=None,  # A client that is busy with a part of a log answers no ping.
    )
    return uvicorn.Server(config)


class _Pages:
    """The routes: static files, a JSON view for each page, the metrics and the trace."""

    def __init__(self, guard: Guard, ask: Ask, sampler: Sampler) -> None:
        self._guard = guard
        self._ask = ask
        self._history = TaskEventCache()
        self._history_lock = threading.RLock()
        self._views: dict[str, View] = {
            "overview": lambda cluster, _: overview.overview(cluster, sampler.samples),
            **_VIEWS,
        }
        routes = [
            Route("/", lambda _: FileResponse(_STATIC / "index.html")),
            Route("/metrics", self._metrics),
            Route("/trace.json", self._trace),
            Route("/api/{view}", self._view),
            Mount("/static", StaticFiles(directory=_STATIC)),
        ]
        self.app = Starlette(
            routes=routes,
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=self._check)],
            exception_handlers={
                ValueError: _bad_request,
                TypeError: _bad_request,
                TimeoutError: _unavailable,
                RayError: _unavailable,
            },
        )

    async def _check(
        self, request: Request, proceed: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        guard, path = self._guard, request.scope["path"]
        given = request.query_params.get("token")
        if refusal := guard.why_refused(request.headers):
            response: Response = PlainTextResponse(refusal, 403)
        elif path in _PUBLIC or guard.admits(
            request.headers, given, request.cookies.get(guard.cookie_name)
        ):
            response = await proceed(request)
            if guard.admits({}, given):
                response.set_cookie(guard.cookie_name, guard.key, httponly=True, samesite="lax")
        else:
            response = _unauthorized(request, guard.cookie_name)
        response.headers.update(_HEADERS)
        return response

    def _view(self, request: Request) -> Response:
        view = self._views.get(request.path_params["view"])
        if view is None:
            return _error(404, "There is no such view.")
        with self._reading() as cluster:
            data = view(cluster, request.query_params)
        if isinstance(data, Response):
            return data
        infos = {key: record.info for key, record in cluster.nodes.items()}
        data["node_names"] = {key: info.name for key, info in infos.items() if info.name != info.ip}
        data["notices"] = list(dict.fromkeys([*cluster.gaps, *cluster.notices]))
        return _json(data)

    def _metrics(self, request: Request) -> Response:
        page = prometheus.exposition(StateReader(self._ask))
        return Response(page, media_type=prometheus.CONTENT_TYPE)

    def _trace(self, request: Request) -> Response:
        with self._reading() as cluster:
            return _json(timeline.trace(cluster, request.query_params))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[StateReader]:
        with contextlib.ExitStack() as held:
            lock_history = partial(held.enter_context, self._history_lock)
            yield _PageReader(self._ask, self._history, lock_history)


class _PageReader(StateReader):
    """Locks the shared history only if it is read, so that a slow view holds up few others."""

    def __init__(
        self, ask: Ask, history: TaskEventCache, lock_history: Callable[[], object]
    ) -> None:
        super().__init__(ask, history)
        self._lock_history = lock_history

    @property
    def history(self) -> TaskEventCache:
        self._lock_history()
        return super().history


def _unauthorized(request: Request, cookie_name: str) -> Response:
    """A browser is asked for the token, and a script is told how to send it."""
    problem = ""
    if "token" in request.query_params or "authorization" in request.headers:
        problem = "That token is wrong. It may be cut short, or be another cluster's."
    elif cookie_name in request.cookies:
        problem = "The token that this browser has kept is wrong: this is a new cluster."
    if request.scope["path"] == "/":
        page = Template((_STATIC / "locked.html").read_text())
        response: Response = HTMLResponse(page.substitute(problem=problem), 401)
    else:
        advice = "Send the cluster's token, as Authorization: Bearer TOKEN."
        response = _error(401, f"{problem} {advice}".strip())
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _bad_request(request: Request, error: Exception) -> Response:
    return _error(400, str(error))


def _unavailable(request: Request, error: Exception) -> Response:
    return _error(503, "The cluster does not answer.")


def _json(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _error(status: int, text: str) -> Response:
    return _json({"error": text}, status)
