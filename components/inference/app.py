"""`faceage app`: a web page on loopback. Uploads exist only in memory.

The page (app.js) owns the state of the controls, and sends all of it with each request.
"""

import asyncio
import logging
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

import uvicorn
from pydantic import BaseModel, Field, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from ..age_groups import ADULT_AGE, MAX_AGE
from ..data.ingest.file_walker import MAX_FILE_BYTES
from ..errors import FaceageError
from ..progress import Progress
from ..runtime.environment import LOOPBACK_HOSTS
from ..templates import render_template
from .face_selection import parse_face
from .media import open_media
from .model import Model
from .preview import PreviewSession

DEFAULT_PORT = 7860
UPLOAD_TTL_SECONDS = 3600
MAX_UPLOAD_COUNT = 8  # A further upload evicts the oldest.
DEFAULT_AGE = 60
MAX_SLIDER_AGE = 100
CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"
)

logger = logging.getLogger(__name__)


class Controls(BaseModel):
    """The body of a request: the values of the page's controls. `model` is an index."""

    model: int = Field(ge=0)
    upload: str = ""
    face: str = "largest"
    age: int = DEFAULT_AGE
    source_age: int | None = Field(None, ge=0, le=MAX_AGE)


@dataclass
class _Upload:
    """An uploaded file, its session for each model index, and the progress of its running video pass."""

    name: str
    content: bytes
    sessions: dict[int, PreviewSession] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    progress: Progress | None = None
    is_deleted: bool = False

    def record_progress(self, progress: Progress) -> None:
        if self.is_deleted:
            raise FaceageError("The upload was deleted.")  # Stops a pass whose result no page awaits.
        self.progress = progress


class WebApp:
    """The request handlers for the generators `models`, each a directory or an MLflow URI."""

    def __init__(self, models: Sequence[str]) -> None:
        self.models = models
        self.uploads: dict[str, _Upload] = {}
        self._load_model = cache(Model.load)

    def build_app(self) -> Starlette:
        """Return the ASGI application. It refuses other host names, which prevents DNS rebinding."""
        routes = [
            Route("/", self._get_page),
            Route("/app.js", lambda request: FileResponse(Path(__file__).with_name("app.js"))),
            Route("/uploads", self._create_upload, methods=["PUT"]),
            Route("/uploads/{id}", self._handle_upload, methods=["GET", "DELETE"]),
            Route("/options", self._wrap_handler(self._get_options), methods=["POST"]),
            Route("/preview", self._wrap_handler(self._get_preview), methods=["POST"]),
            Route("/download", self._wrap_handler(self._get_download), methods=["POST"]),
        ]
        middleware = [Middleware(TrustedHostMiddleware, allowed_hosts=LOOPBACK_HOSTS)]
        handlers: Any = {FaceageError: _build_error_response, ClientDisconnect: _build_error_response}
        return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)

    def get_model(self, index: int) -> Model:
        """Return the model at `index`, loading it on first use."""
        if index >= len(self.models):
            raise FaceageError("The server has other models now. Reload the page.")
        return self._load_model(self.models[index])

    def delete_upload(self, upload_id: str) -> None:
        """Forget the upload `upload_id`, if it exists, and stop any work on it."""
        upload = self.uploads.pop(upload_id, None)
        if upload:
            upload.is_deleted = True

    def _get_page(self, request: Request) -> Response:
        page = render_template("inference/app.html", models=self.models, adult_age=ADULT_AGE, max_age=MAX_AGE)
        return HTMLResponse(page, headers={"Content-Security-Policy": CONTENT_SECURITY_POLICY})

    async def _create_upload(self, request: Request) -> Response:
        """PUT, because a browser lets another site send it only after a CORS preflight, which fails."""
        name = request.query_params.get("name", "upload")
        content = bytearray()
        async for chunk in request.stream():
            content += chunk
            if len(content) > MAX_FILE_BYTES:
                raise FaceageError(
                    f"{name} is over {MAX_FILE_BYTES // 2**20} MB. Use the command faceage age."
                )
        if len(self.uploads) >= MAX_UPLOAD_COUNT:
            self.delete_upload(next(iter(self.uploads)))
        upload_id = secrets.token_urlsafe()
        self.uploads[upload_id] = _Upload(name, bytes(content))
        asyncio.get_running_loop().call_later(UPLOAD_TTL_SECONDS, self.delete_upload, upload_id)
        return JSONResponse({"id": upload_id, "ttl_seconds": UPLOAD_TTL_SECONDS})

    async def _handle_upload(self, request: Request) -> Response:
        """DELETE forgets an upload, and GET returns the progress of its running video pass."""
        if request.method == "DELETE":
            self.delete_upload(request.path_params["id"])
        upload = self.uploads.get(request.path_params["id"])
        progress = upload.progress if upload else None
        return JSONResponse(progress and {"done": progress.done, "total": progress.total})

    def _wrap_handler(
        self, handler: Callable[[Controls], Response]
    ) -> Callable[[Request], Awaitable[Response]]:
        async def handle_request(request: Request) -> Response:
            try:
                controls = Controls.model_validate_json(await request.body())
            except ValidationError as error:
                raise FaceageError(f"Invalid request: {error}") from error
            return await run_in_threadpool(handler, controls)

        return handle_request

    def _get_options(self, controls: Controls) -> Response:
        """Return the target ages of the model and, if there is an upload, its faces."""
        generator = self.get_model(controls.model).generator
        ages = [age for low, high in generator.ranges for age in range(low, min(high, MAX_SLIDER_AGE) + 1)]
        default_age = generator.get_typical_age(0) if generator.spec.removes_background else DEFAULT_AGE
        options = self._use_session(controls, PreviewSession.describe_options) if controls.upload else {}
        if options.get("is_video"):
            ages = [age for age in ages if age >= ADULT_AGE]
        if not ages:
            raise FaceageError(f"This model has no target age of {ADULT_AGE} or more, which a video needs.")
        return JSONResponse(options | {"ages": ages, "default_age": default_age})

    def _get_preview(self, controls: Controls) -> Response:
        arguments = parse_face(controls.face), controls.age, controls.source_age
        return JSONResponse(self._use_session(controls, lambda session: session.render_preview(*arguments)))

    def _get_download(self, controls: Controls) -> Response:
        arguments = parse_face(controls.face), controls.age, controls.source_age
        name, content = self._use_session(controls, lambda session: session.encode_download(*arguments))
        headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name)}"}
        return Response(content, headers=headers, media_type="application/octet-stream")

    def _use_session[Result](self, controls: Controls, action: Callable[[PreviewSession], Result]) -> Result:
        """Return `action` of the session for the upload and the model. Its errors name the file."""
        model = self.get_model(controls.model)
        upload = self.uploads.get(controls.upload)
        if not upload:
            raise FaceageError("The upload has expired, and was deleted. Choose the file again.")
        with upload.lock:
            try:
                if controls.model not in upload.sessions:
                    media = open_media(
                        model.generator, upload.content, "all", model.device, upload.record_progress
                    )
                    upload.sessions = {controls.model: PreviewSession(upload.name, media)}
                return action(upload.sessions[controls.model])
            except FaceageError as error:
                raise FaceageError(f"{upload.name}: {error}") from error
            finally:
                upload.progress = None


def serve_app(models: Sequence[str], port: int | None) -> None:
    """Serve the page for `models` until Ctrl-C, on `port`, or else on 7860 or any free port."""
    web_app = WebApp(models)
    web_app.get_model(0)
    with _open_socket(port) as listener:
        logger.info(f"Open http://127.0.0.1:{listener.getsockname()[1]} and stop with Ctrl-C.")
        config = uvicorn.Config(web_app.build_app(), log_level="warning", timeout_graceful_shutdown=1)
        try:
            with suppress(KeyboardInterrupt):
                uvicorn.Server(config).run([listener])
        finally:
            for upload_id in list(web_app.uploads):
                web_app.delete_upload(upload_id)


def _open_socket(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port or DEFAULT_PORT))
    except OSError as error:
        if port:
            raise FaceageError(
                f"Port {port} is in use or not permitted. Choose another with --port."
            ) from error
        return socket.create_server(("127.0.0.1", 0))


def _build_error_response(request: Request, error: Exception) -> Response:
    return JSONResponse({"error": str(error)}, status_code=400)
