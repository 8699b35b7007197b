"""The routes, their errors, and the guard in front of them."""

from importlib import resources
from typing import Any

from fastapi import FastAPI, Request, Response, WebSocket
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from asr.serving import streams, transcriptions
from asr.serving.limits import Places, Rejected, server_fault
from asr.serving.service import READY, Service
from common.io.console import log

# Of every response. The page may load nothing from elsewhere, run no inline code, and turn no text into markup.
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_CLIENT_LEFT = 499  # As nginx logs it. No one is there to read it.


def build_app(service: Service) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)  # Its own manual would load scripts from elsewhere.
    page = {file.name: file.read_bytes() for file in (resources.files(__package__) / "page").iterdir()}

    @app.post("/v1/audio/transcriptions")
    async def transcribe(request: Request) -> Response:
        return await transcriptions.transcribe(service, request)

    @app.websocket("/v1/stream")
    async def stream(socket: WebSocket) -> None:
        await streams.stream(service, socket)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [_model(service)]})

    @app.get("/v1/models/{name:path}")
    async def model() -> Response:
        """Any name means the one model, as it does in a transcription."""
        return JSONResponse(_model(service))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        body = {"status": service.status, "uploads": service.queue.taken, "streams": service.streams.taken}
        return JSONResponse(body, 200 if service.status == READY else 503)

    @app.get("/")
    @app.get("/page/{name}")
    async def page_file(request: Request) -> Response:
        name = request.path_params.get("name", "index.html")
        if name not in page:
            raise HTTPException(404)
        return Response(page[name], media_type=_MEDIA_TYPES[name.rpartition(".")[2]])

    for kind in Rejected, HTTPException, ClientDisconnect, Exception:
        app.add_exception_handler(kind, _on_error)
    return _guarded(app, service)


def _model(service: Service) -> dict[str, Any]:
    """OpenAI's fields, and then what the page needs to know."""
    standard = {"id": service.name, "object": "model", "created": service.started, "owned_by": "keel"}
    return standard | {"streams": service.recognizer.streams, "limits": service.limits._asdict()}


def _guarded(app: ASGIApp, service: Service) -> ASGIApp:
    requests = Places(service.limits.max_requests, "requests at once")

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            service.access.check(HTTPConnection(scope))
            requests.check()
        except Rejected as rejection:
            await _refusal(rejection)(scope, receive, send)
            return
        with requests.take():
            await app(scope, receive, send)

    return guarded


async def _on_error(request: Request, error: Exception) -> Response:
    """After a 500, Starlette raises the error again, and uvicorn logs it."""
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_LEFT)
    if isinstance(error, Rejected):
        return _refusal(error)
    if not isinstance(error, HTTPException):
        return _refusal(server_fault())
    if error.status_code == 400:
        return _refusal(Rejected(400, "invalid_value", f"The form can't be read: {error.detail}"))
    route = f"{request.method} {request.scope['path']}"
    message = f"There is no {route!r:.100}. Audio goes to POST /v1/audio/transcriptions, or the WebSocket /v1/stream."
    response = _refusal(Rejected(error.status_code, "unknown_url", message))
    response.headers.update(error.headers or {})
    return response


def _refusal(rejection: Rejected) -> Response:
    log.info(f"Refused with {rejection.status}: {rejection}")
    return JSONResponse(rejection.to_json(), rejection.status, _ADVICE.get(rejection.status))
