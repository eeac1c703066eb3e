"""`kilnlm site`: writes a chat page that any static file host can serve."""

import argparse
from pathlib import Path

from kilnlm.cli.arguments import Subparsers
from kilnlm.cli.terminal import megabytes, note


def add_parser(subparsers: Subparsers) -> None:
    parser = subparsers.add_parser("site", help="write a static chat page for some artifacts")
    parser.add_argument("folders", metavar="DIR", type=Path, nargs="+", help="an artifact for webgpu, wasm or both")
    parser.add_argument("-o", "--output", metavar="OUT", type=Path, required=True, help="the folder to write")
    parser.add_argument(
        "--model-url",
        metavar="URL",
        action="append",
        default=[],
        help="where another host, such as the Hugging Face hub, serves DIR, which is then not copied; one for each DIR",
    )
    parser.add_argument(
        "--allow-origin",
        metavar="ORIGIN",
        action="append",
        default=[],
        help="a further origin that such a host redirects downloads to; the hub's are known",
    )
    parser.set_defaults(handler=execute)


def execute(arguments: argparse.Namespace) -> None:
    from kilnlm.site import build_site

    listings = build_site(arguments.folders, arguments.output, arguments.model_url, arguments.allow_origin)
    models = ", ".join(f"{listing['name']} ({megabytes(listing['bytes'])})" for listing in listings)
    note(f"Wrote {arguments.output} with {models}. Serve it over HTTPS, or from 127.0.0.1.")
    for folder, url in zip(arguments.folders, arguments.model_url, strict=False):
        note(f"The page expects the files of {folder} at {url}")
