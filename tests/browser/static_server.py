"""A file server on 127.0.0.1 that a test can make misbehave."""

import contextlib
import hashlib
import json
import mimetypes
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

# Everything is served from a sub-path, as on GitHub Pages.
PREFIX = "/some/project/"
PLAN = "webgpu/plan.json"


class StaticServer(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder = folder
        self.url = f"http://127.0.0.1:{self.server_port}{PREFIX}"
        self.blank_url = f"{self.url}blank.html"
        # Served in place of a file: bytes, or None for a 404.
        self.replaced = {"blank.html": b"<!doctype html><link rel=icon href=data:,>"}
        # These files stop half-way until `resume` is set.
        self.stalled = set()
        self.resume = threading.Event()
        self.requested = []
        self.headers = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01]).start()
        return self

    def __exit__(self, *exception):
        self.resume.set()
        self.shutdown()
        self.server_close()

    def read(self, name):
        if name in self.replaced:
            return self.replaced[name]
        return (self.folder / name).read_bytes() if (self.folder / name).is_file() else None

    def isolate(self):
        """Send the headers under which a page may share memory between threads."""
        self.headers |= {"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Embedder-Policy": "require-corp"}

    def edit_json(self, name, **changes):
        self.replaced[name] = json.dumps(json.loads(self.read(name)) | changes).encode()

    def edit_plan(self, model, edit):
        """Serve the plan as `edit` leaves it, with a manifest that agrees."""
        plan, manifest = json.loads(self.read(model + PLAN)), f"{model}kilnlm.json"
        edit(plan)
        data = self.replaced[model + PLAN] = json.dumps(plan).encode()
        entry = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        self.edit_json(manifest, files=json.loads(self.read(manifest))["files"] | {PLAN: entry})

    def add_probe(self, setup=""):
        """Put gpu_probe.js, then `setup`, in front of the runtime. A worker gets them too, unlike an init script."""
        probe = Path(__file__).with_name("gpu_probe.js").read_bytes()
        self.replaced["kilnlm.js"] = b"%s\n%s;\n%s" % (probe, setup.encode(), (self.folder / "kilnlm.js").read_bytes())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.removeprefix(PREFIX) or "index.html"
        self.server.requested.append(name)
        body = self.server.read(name) if path.startswith(PREFIX) else None
        with contextlib.suppress(ConnectionError):
            if body is None:
                self.send_error(404)
                return
            self.send_response(200)
            self.send_header("Content-Type", mimetypes.guess_type(name)[0] or "application/octet-stream")
            self.send_header("Content-Length", str(len(body)))
            for header, value in self.server.headers.items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(body[: len(body) // 2])
            if name in self.server.stalled:
                self.server.resume.wait()
            self.wfile.write(body[len(body) // 2 :])

    def log_message(self, *arguments):
        pass
