"""`kilnlm serve`: OpenAI's HTTP API, and the web page."""

import argparse
import os
from typing import TYPE_CHECKING

from kilnlm.cli import arguments as shared
from kilnlm.cli.terminal import note, show

if TYPE_CHECKING:
    from kilnlm.server.access import Access


def add_parser(subparsers: shared.Subparsers) -> None:
    parser = subparsers.add_parser("serve", help="serve OpenAI's API and the chat page")
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a key (default: 127.0.0.1)")
    parser.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: 8000)")
    add_service_arguments(parser)
    parser.set_defaults(handler=execute)


def add_service_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_model_arguments(parser)
    add = parser.add_argument
    add("--api-key", metavar="KEY", help="what clients must send (default: $KILNLM_API_KEY, which `ps` does not show)")
    add("--allow-host", action="append", default=[], metavar="NAME", help="a further name for this server; repeatable")
    add("--allow-origin", action="append", default=[], metavar="URL", help="a site whose pages may call; repeatable")
    add("--cache-mb", type=positive, default=1024, metavar="N", help="room for all requests' tokens (default: 1024)")
    add("--max-queue", type=positive, default=256, metavar="N", help="most replies running or waiting (default: 256)")


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, not {text!r}")
    return int(text)


def access_of(arguments: argparse.Namespace) -> "Access":
    from kilnlm.server.access import Access

    key = (os.environ.get("KILNLM_API_KEY") or None) if arguments.api_key is None else arguments.api_key
    return Access(key, arguments.allow_host, arguments.allow_origin)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.server.listener import Server, listen
    from kilnlm.server.service import Service

    access = access_of(arguments)
    # The port is taken first, so that a clash shows before the wait.
    with (
        listen(arguments.host, arguments.port, access) as listener,
        shared.load_model(arguments, arguments.cache_mb) as model,
    ):
        access.hosts.add(arguments.host.lower())
        server = Server(service := Service(model, arguments.max_queue), access)
        host = {"0.0.0.0": "127.0.0.1", "": "127.0.0.1", "::": "::1"}.get(arguments.host, arguments.host)
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        note(f"{service.name} on {model.device.name} ({model.device.description}). Ctrl-C stops the server.")
        show(f"Chat at {url} or point an OpenAI client at {url}v1")
        server.run([listener])
