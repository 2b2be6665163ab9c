"""The chat page: static files that talk to /v1/chat/completions."""

from pathlib import Path

from fastapi import APIRouter, Response

from ..errors import ApiError

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Nothing inline runs and nothing comes from elsewhere, even if markup from a model got past the sanitiser.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_router() -> APIRouter:
    router = APIRouter()
    files = {file.relative_to(_FOLDER).as_posix(): file for file in _FOLDER.rglob("*") if file.suffix in _TYPES}
    contents = {name: file.read_bytes() for name, file in files.items()}

    @router.get("/page/{name:path}")
    async def resource(name: str) -> Response:
        if name not in contents:
            raise ApiError(404, "Not Found")
        return Response(contents[name], media_type=_TYPES[files[name].suffix], headers=_HEADERS)

    @router.api_route("/", methods=["GET", "HEAD"])  # Ollama's clients probe it
    async def index() -> Response:
        return await resource("index.html")

    return router
