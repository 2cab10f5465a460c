"""The HTTP side of the job API: its routes, who may use them, and the limits of a request."""

import asyncio
import codecs
import contextlib
import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from shoal._core.protocol.framing import MAX_FRAME_BYTES, BadFrame, FrameReader, encode
from shoal._core.protocol.messages import AskDurability, Question, RefusalReason
from shoal._runtime.net.client import answer_from_control, ask_control
from shoal._runtime.net.dashboard_route import HEALTH_PATH, QUESTION_PATH, VERSIONS_HEADER
from shoal._runtime.net.handshake import VERSIONS, describe_mismatch
from shoal._runtime.net.node_folder import Site
from shoal._state.reader import connect
from shoal._support.sizes import format_size
from shoal._support.version import RAY_VERSION
from shoal._tools.dashboard.guard import Guard
from shoal._tools.dashboard.job_api.jobs import Jobs
from shoal._tools.dashboard.job_api.packages import Packages
from shoal.exceptions import RayError
from shoal.job_submission import JobSubmissionClient
from shoal.job_submission._head import JobError

T = TypeVar("T")

LARGEST_UPLOAD = 100 * 2**20
_LARGEST_SUBMISSION = 2**20
_FRAME_BYTES = 2**18  # Of a followed log. Clients refuse messages of a few MiB.
_HEALTH_TIMEOUT_S = 5.0
_HEALTH_THREADS = 4
_PREFIXES = ("/api/jobs/", "/api/packages/", "/api/version", HEALTH_PATH, QUESTION_PATH)
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}


def is_for_job_api(scope: Scope) -> bool:
    """A GET of /api/jobs, without the slash, is for one of the dashboard's pages."""
    path = scope["path"]
    return bool(path.startswith(_PREFIXES) or (path, scope.get("method")) == ("/api/jobs", "POST"))


class JobApi:
    """An ASGI application, in a process that is connected to the cluster at `site`."""

    def __init__(self, guard: Guard, site: Site) -> None:
        self._guard = guard
        self._site = site
        ask = connect(None)
        self._packages = Packages(ask)
        self._jobs = jobs = Jobs(JobSubmissionClient(), ask, self._packages)
        # Many requests wait, as for a log's next line. With a limit, they would hold up the rest.
        self._threads = anyio.CapacityLimiter(math.inf)
        self._health_threads = anyio.CapacityLimiter(_HEALTH_THREADS)
        job, package = "/api/jobs/{id:path}", "/api/packages/gcs/{name}"
        routes = [
            Route(HEALTH_PATH, self._health),
            Route(QUESTION_PATH, self._question, methods=["POST"]),
            Route("/api/version", _version),
            Route(package, self._find_package),
            Route(package, self._upload, methods=["PUT"]),
            Route("/api/jobs", self._submit, methods=["POST"]),
            Route("/api/jobs/", self._submit, methods=["POST"]),
            Route("/api/jobs/", self._list),
            WebSocketRoute(f"{job}/logs/tail", self._tail),
            Route(f"{job}/logs/tail", _needs_websocket),
            Route(f"{job}/logs", self._about_job(jobs.logs)),
            Route(f"{job}/stop", self._about_job(jobs.stop), methods=["POST"]),
            Route(job, self._about_job(jobs.describe)),
            Route(job, self._about_job(jobs.delete), methods=["DELETE"]),
        ]
        errors = (ValueError, TypeError, OSError, RayError, ClientDisconnect)
        self._app = Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, _failure))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == HEALTH_PATH else self._refusal(HTTPConnection(scope))
        await (refusal or self._app)(scope, receive, send)

    def _refusal(self, request: HTTPConnection) -> Response | None:
        if why := self._guard.why_refused(request.headers):
            return _text(403, why)
        offered = self._guard.offered_for_jobs(request.headers, request.cookies)
        if not offered:
            response = _text(401, "Send the cluster's token, as Authorization: Bearer TOKEN.")
            response.headers["WWW-Authenticate"] = "Bearer"
            return response
        if self._guard.has_token(offered):
            return None
        if self._guard.admits({}, *offered):
            return _text(403, "The key of a link only reads. Jobs need the cluster's token.")
        return _text(403, "That is not the cluster's token.")

    async def _in_thread(self, function: Callable[..., T], *args: object) -> T:
        return await anyio.to_thread.run_sync(function, *args, limiter=self._threads)

    async def _health(self, request: Request) -> Response:
        def check() -> None:
            ask_control(self._site, AskDurability(), _HEALTH_TIMEOUT_S)

        try:
            await anyio.to_thread.run_sync(check, limiter=self._health_threads)
        except OSError:
            return _text(503, "unavailable")
        return _text(200, "success")

    async def _question(self, request: Request) -> Response:
        """For Shoal's own tools, which can then do all that they can at the head's port."""
        if (theirs := request.headers.get(VERSIONS_HEADER, "none")) != VERSIONS:
            return _text(409, describe_mismatch(VERSIONS, theirs))
        answer = await self._in_thread(self._answer, await _body(request, MAX_FRAME_BYTES))
        return Response(answer, headers={VERSIONS_HEADER: VERSIONS, **_HEADERS})

    def _answer(self, body: bytes) -> bytes:
        with contextlib.suppress(BadFrame):
            match FrameReader().feed(body):
                case [Question() as question]:
                    return encode([answer_from_control(self._site, question)])
        raise ValueError("The request's body is not a question in Shoal's protocol.")

    async def _find_package(self, request: Request) -> Response:
        name = request.path_params["name"]
        if await self._in_thread(self._packages.needs_upload, name):
            return _text(404, f"The package {name} has to be uploaded.")
        return _text(200, "")

    async def _upload(self, request: Request) -> Response:
        data = await _body(request, LARGEST_UPLOAD)
        await self._in_thread(self._packages.put, request.path_params["name"], data)
        return _text(200, "")

    async def _submit(self, request: Request) -> Response:
        body = await _body(request, _LARGEST_SUBMISSION)
        return _json(await self._in_thread(self._jobs.submit, body))

    async def _list(self, request: Request) -> Response:
        return _json(await self._in_thread(self._jobs.describe_all))

    def _about_job(
        self, action: Callable[[str], object]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def respond(request: Request) -> Response:
            return _json(await self._in_thread(action, request.path_params["id"]))

        return respond

    async def _tail(self, socket: WebSocket) -> None:
        """It reads on only when the client has taken the last part."""
        pieces = await self._in_thread(self._jobs.follow, socket.path_params["id"])
        await socket.accept()
        hangup = asyncio.create_task(_until_hangup(socket))
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # After an error there is no closing frame, by which clients know that the log is not whole.
        with contextlib.suppress(OSError, JobError, WebSocketDisconnect):
            while piece := await self._in_thread(next, pieces, None):
                if hangup.done():
                    return
                for start in range(0, len(piece.data), _FRAME_BYTES):
                    if text := decoder.decode(piece.data[start : start + _FRAME_BYTES]):
                        await socket.send_text(text)
            if text := decoder.decode(b"", final=True):
                await socket.send_text(text)
            await socket.close()
        hangup.cancel()


async def _until_hangup(socket: WebSocket) -> None:
    while (await socket.receive())["type"] != "websocket.disconnect":
        pass


async def _body(request: Request, limit: int) -> bytes:
    """A body that announces too great a length is not read at all."""
    too_large = HTTPException(413, f"This request may take {format_size(limit)} at most.")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limit:
            raise too_large
        chunks.append(chunk)
    return b"".join(chunks)


async def _version(request: Request) -> Response:
    """Ray's clients decide by these what they may ask for."""
    return _json({"version": "4", "ray_version": RAY_VERSION, "ray_commit": "", "session_name": ""})


async def _needs_websocket(request: Request) -> Response:
    return _text(426, "This needs a WebSocket, and the package websockets on the head.")


async def _failure(request: HTTPConnection, error: Exception) -> Response:
    if isinstance(error, JobError) and error.reason is RefusalReason.NO_SUCH_JOB:
        return _text(404, str(error))
    if isinstance(error, OSError | RayError):
        return _text(503, f"The cluster does not answer: {error}")
    return _text(400, str(error))


def _text(status: int, text: str) -> Response:
    return PlainTextResponse(text.encode(errors="replace"), status, _HEADERS)


def _json(value: object) -> Response:
    return Response(msgspec.json.encode(value), 200, _HEADERS, "application/json")
