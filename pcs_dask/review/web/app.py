"""The page's HTTP interface. Every path starts with a secret token, and only loopback names are served."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pcs_dask.errors import InputError, RunError
from pcs_dask.review.web.retraining import Retrainer
from pcs_dask.review.web.service import Change, GridRequest, ReviewService
from pcs_dask.storage.records import to_record

HOST_NAMES = ("127.0.0.1", "localhost")
MAX_BODY_BYTES = 2**20
IMAGE_SIDES = {"thumbnails": 480, "images": 1600}
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
STATUS_OF_ERROR: dict[type[Exception], int] = {InputError: 400, msgspec.DecodeError: 400, RunError: 503, OSError: 500}


@dataclass(frozen=True)
class SaveRequest:
    changes: list[Change]
    are_questions: bool = False
    is_undo: bool = False


@dataclass(frozen=True)
class RetrainRequest:
    accept_model: bool = False


def create_app(service: ReviewService, retrainer: Retrainer, token: str) -> ASGIApp:
    def get_grid(request: Request) -> Response:
        return JSONResponse(service.get_grid(msgspec.convert(dict(request.query_params), GridRequest, strict=False)))

    def make_image_route(name: str, max_side: int) -> Route:
        def get_image(request: Request) -> Response:
            if (data := service.render_image(request.path_params["row"], max_side)) is None:
                return PlainTextResponse("The image is missing or unreadable.", 404)
            return Response(data, media_type="image/jpeg", headers={"Cache-Control": "private, max-age=600"})

        return Route(f"/{name}/{{row:int}}", get_image)

    routes = [
        Route("/api/summary", lambda _: JSONResponse(service.get_summary())),
        Route("/api/grid", get_grid),
        Route("/api/retraining", lambda _: JSONResponse(to_record(retrainer.status))),
        _make_post_route("/api/retraining", RetrainRequest, lambda body: retrainer.start(body.accept_model)),
        _make_post_route(
            "/api/answers",
            SaveRequest,
            lambda body: service.save_changes(body.changes, body.are_questions, body.is_undo),
        ),
        *(make_image_route(*item) for item in IMAGE_SIDES.items()),
        Mount("/", StaticFiles(packages=[(__package__, "static")], html=True)),
    ]
    handlers = dict.fromkeys(STATUS_OF_ERROR, _report_error)
    return AccessGuard(Starlette(routes=[Mount(f"/{token}", routes=routes)], exception_handlers=handlers), token)


@dataclass(frozen=True)
class AccessGuard:
    """The token keeps out other local users; `Host` stops DNS rebinding, and `Origin` other sites' requests.

    The token is in the path because a cookie would go to every port of the host.
    """

    app: ASGIApp
    token: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(SECURITY_HEADERS)
                headers.setdefault("Cache-Control", "no-store")
            await send(message)

        problem = self._find_problem(scope)
        await (PlainTextResponse(problem, 403) if problem else self.app)(scope, receive, send_with_headers)

    def _find_problem(self, scope: Scope) -> str | None:
        host, origin = (Headers(scope=scope).get(name) for name in ("host", "origin"))
        if (host or "").partition(":")[0] not in HOST_NAMES:  # Any port, since a tunnel may use another one.
            return f"The Host header must name {' or '.join(HOST_NAMES)}."
        if origin != f"http://{host}" and (origin or scope["method"] not in ("GET", "HEAD")):
            return "The Origin header must be the page's own."
        given = scope["path"].removeprefix("/").partition("/")[0]
        if not secrets.compare_digest(given.encode(errors="replace"), self.token.encode()):
            return "Open the address that `pcs-dask review` printed. It changes with each start."
        return None


def _make_post_route[T](path: str, model: type[T], function: Callable[[T], Any]) -> Route:
    async def handle_post(request: Request) -> Response:
        body = msgspec.json.decode(await request.body(), type=model)
        return JSONResponse(to_record(await run_in_threadpool(function, body)))

    return Route(path, handle_post, methods=["POST"], max_body_size=MAX_BODY_BYTES)


def _report_error(_request: Request, error: Exception) -> Response:
    return PlainTextResponse(
        str(error), next(code for kind, code in STATUS_OF_ERROR.items() if isinstance(error, kind))
    )
