"""`kilnlm demo`: compiles a small model, prints an answer and serves the chat page."""

import argparse
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from kilnlm.cli.arguments import Subparsers
from kilnlm.cli.compiler import artifact_for
from kilnlm.cli.reply import Reply
from kilnlm.cli.terminal import note, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is a kiln used for?"


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("demo", help="compile a small model, print an answer and serve the chat page")
    parser.add_argument("model", metavar="MODEL", nargs="?", default=MODEL, help=f"as for run (default: {MODEL})")
    parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1; 0 takes a free one (default: 8000)")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm import load
    from kilnlm.cli.file_server import file_server
    from kilnlm.site import build_site

    with tempfile.TemporaryDirectory(prefix="kilnlm-demo-") as scratch:
        site = Path(scratch, "site")
        # The port is taken first, so that a clash shows before the wait.
        with file_server(site, arguments.port) as server:
            artifact = artifact_for(arguments.model)
            with closing(load(artifact)) as model:
                show(f"> {QUESTION}")
                reply = Reply()
                reply.stream(model.chat([{"role": "user", "content": QUESTION}], max_tokens=96, temperature=0))
                note(f"{model.device.name}: {reply.timings()}")
            build_site([artifact], site)
            with suppress(KeyboardInterrupt):
                show(f"\nChat in your browser at http://127.0.0.1:{server.server_port}/ (Ctrl-C stops the server)")
                server.serve_forever()
