"""Other hosts that hold a site's models, and what its content security policy must allow for them."""

import re
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

from kilnlm.artifact import MANIFEST_FILE
from kilnlm.errors import KilnError

HUB = "https://huggingface.co"
# The hub redirects downloads to hosts under these, and often adds new ones.
HUB_STORAGE = ("https://*.huggingface.co", "https://*.hf.co")
HUB_PAGE = re.compile(
    r"https://(?:www\.)?(?:huggingface|hf)\.co/(?P<repository>(?:datasets/|spaces/)?[^/]+/[^/]+)/"
    r"(?:(?:tree|blob|resolve)/(?P<folder>.+))?"
)
# An origin goes into the policy as it is, so it may hold nothing that the policy or its file would read as syntax.
# A page on HTTPS may use plain HTTP only on its own machine.
ORIGIN = re.compile(r"(https://(\*\.)?[a-z\d-]+(\.[a-z\d-]+)*|http://(localhost|127\.0\.0\.1))(:\d{1,5})?", re.ASCII)


def folder_url(url: str) -> str:
    """The address to load an artifact from. A repository's page on the hub stands for its files."""
    parts = re.fullmatch(r"([^/]*//[^/*]+)(/[^?#]*)?", url)
    if not parts or not ORIGIN.fullmatch(parts[1].lower()):
        raise KilnError(
            f"--model-url {url} should be a folder's address, such as https://example.com/models/smol/, "
            "with no password and no query."
        )
    path = quote(parts[2] or "", safe="/%@:+", errors="surrogateescape").removesuffix(f"/{MANIFEST_FILE}")
    folder = f"{parts[1].lower()}{path.rstrip('/')}/"
    page = HUB_PAGE.fullmatch(folder)
    return f"{HUB}/{page['repository']}/resolve/{page['folder'] or 'main/'}" if page else folder


def policy_sources(folders: Sequence[str], redirects: Sequence[str]) -> list[str]:
    """A policy applies to every step of a redirect, so it lists where the folders' hosts send a download too."""
    sources = [f"{parts.scheme}://{parts.netloc}" for parts in map(urlsplit, folders)]
    if HUB in sources:
        sources += HUB_STORAGE
    for origin in redirects:
        sources.append(origin.lower().removesuffix("/"))
        if not ORIGIN.fullmatch(sources[-1]):
            raise KilnError(f"--allow-origin {origin} should be like https://cdn.example.com or https://*.example.com.")
    return list(dict.fromkeys(sources))
