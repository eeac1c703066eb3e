"""`kilnlm site`: writes a chat page that any static file host can serve."""

import argparse
from pathlib import Path

from kilnlm.cli.arguments import Subparsers
from kilnlm.cli.terminal import megabytes, note


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("site", help="write a static chat page for some artifacts")
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="an artifact with the webgpu target")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="the folder to write")
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.site import build_site

    listings = build_site(arguments.folders, arguments.output)
    models = ", ".join(f"{listing['name']} ({megabytes(listing['bytes'])})" for listing in listings)
    note(f"Wrote {arguments.output} with {models}. WebGPU needs it served over HTTPS, or from 127.0.0.1.")
