"""Serves a folder to browsers on this machine."""

from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from os import PathLike
from pathlib import Path

from kilnlm.errors import KilnError
from kilnlm.site import ISOLATION_HEADERS


class QuietHandler(SimpleHTTPRequestHandler):
    def handle(self) -> None:
        # Closing the tab in the middle of a download is no fault.
        with suppress(ConnectionError):
            super().handle()

    def guess_type(self, path: str | PathLike[str]) -> str:
        # Windows' registry often calls a script plain text, which a browser refuses to run.
        return "text/javascript" if Path(path).suffix == ".js" else super().guess_type(path)

    def end_headers(self) -> None:
        for name, value in ISOLATION_HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *args: object) -> None:
        """A line for every shard would scroll the address out of sight."""


def file_server(folder: Path, port: int) -> ThreadingHTTPServer:
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), partial(QuietHandler, directory=str(folder)))
    except (OSError, OverflowError) as error:
        raise KilnError(f"Cannot listen on port {port} ({error}). Choose another with --port.") from error
