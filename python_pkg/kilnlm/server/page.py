"""The web page and the model's browser files. A path is looked up in a table, never on the disk."""

import logging
from pathlib import Path, PurePosixPath

from starlette.exceptions import HTTPException
from starlette.responses import FileResponse, Response
from starlette.types import Receive, Scope, Send

from kilnlm.artifact import Artifact
from kilnlm.errors import KilnError
from kilnlm.site import ISOLATION_HEADERS, Files, site_files

HEADERS = ISOLATION_HEADERS | {
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
# The system's own table is wrong for scripts on some Windows machines.
MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".json": "application/json",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
    ".wasm": "application/wasm",
}


class Page:
    """Anyone who reaches the server gets these files, so a `private` model's are left out."""

    def __init__(self, artifact: Artifact, private: bool) -> None:
        manifest = artifact.manifest.copy()
        if private:
            manifest["targets"], manifest["files"] = [], {}
        self._files: Files = {}
        try:
            self._files = site_files({manifest["name"]: Artifact(artifact.folder, manifest)}, api="v1/")
        except KilnError as error:
            logging.getLogger("kilnlm").warning("Serving no web page. %s", error)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path_params"]["path"] or "index.html"
        source = self._files.get(path)
        if (
            source is None
            or scope["method"] not in ("GET", "HEAD")
            or (isinstance(source, Path) and not source.exists())
        ):
            raise HTTPException(404)
        media_type = MEDIA_TYPES.get(PurePosixPath(path).suffix, "application/octet-stream")
        if isinstance(source, Path):
            await FileResponse(source, 200, HEADERS, media_type)(scope, receive, send)
        else:
            await Response(source, 200, HEADERS, media_type)(scope, receive, send)
