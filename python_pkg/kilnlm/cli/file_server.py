"""Serves a folder to browsers on this machine."""

from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from kilnlm.errors import KilnError


class QuietHandler(SimpleHTTPRequestHandler):
    def handle(self) -> None:
        # Closing the tab in the middle of a download is no fault.
        with suppress(ConnectionError):
            super().handle()

    def log_message(self, format: str, *args: object) -> None:
        """A line for every shard would scroll the address out of sight."""


def file_server(folder: Path, port: int) -> ThreadingHTTPServer:
    try:
        return ThreadingHTTPServer(("127.0.0.1", port), partial(QuietHandler, directory=str(folder)))
    except (OSError, OverflowError) as error:
        raise KilnError(f"Cannot listen on port {port} ({error}). Choose another with --port.") from error
