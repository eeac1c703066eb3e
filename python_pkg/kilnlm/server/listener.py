"""Runs the application on uvicorn until a signal ends it."""

import asyncio
import signal
import socket
import time
from types import FrameType

import uvicorn

from kilnlm.errors import KilnError
from kilnlm.server.access import Access, is_loopback
from kilnlm.server.app import create_app
from kilnlm.server.service import Service

# Within the ten seconds that Docker allows.
GRACE_SECONDS = 5
# For the last events to get out.
FAREWELL_SECONDS = 1
# Longer than clients and balancers keep an idle connection, so that none reuses one as it closes.
KEEP_ALIVE_SECONDS = 95
MAX_HEADER_BYTES = 2**16


def listen(host: str, port: int, access: Access) -> socket.socket:
    if not (access.api_key or is_loopback(host)):
        raise KilnError(
            f"Other machines could reach {host!r}, so it needs a key: give --api-key or set KILNLM_API_KEY."
        )
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        raise KilnError(f"Cannot listen on {host}, port {port} ({error}). See --host and --port.") from error
    # Connections inherit this. Without it, an event can wait 40 ms for the last one to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Server(uvicorn.Server):
    """SIGTERM gives replies a few seconds to finish. Ctrl-C ends them at once."""

    def __init__(self, service: Service, access: Access) -> None:
        config = uvicorn.Config(
            create_app(service, access),
            # httptools is a little quicker, but takes headers of any size and drops a body that comes with `Upgrade`.
            http="h11",
            h11_max_incomplete_event_size=MAX_HEADER_BYTES,
            ws="none",
            lifespan="off",
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._service, self._deadline = service, 0.0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        patient = sig == signal.SIGTERM and not self.should_exit
        self._deadline, self.should_exit = time.monotonic() + GRACE_SECONDS * patient, True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        ending = asyncio.create_task(self._end_requests())
        await super().shutdown(sockets)
        ending.cancel()

    async def _end_requests(self) -> None:
        while time.monotonic() < self._deadline:
            await asyncio.sleep(0.1)
        self._service.stop()
        await asyncio.sleep(FAREWELL_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
