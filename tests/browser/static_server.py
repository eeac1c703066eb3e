"""A file server on 127.0.0.1 that a test can make misbehave."""

import contextlib
import hashlib
import json
import mimetypes
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

# Everything is served from a sub-path, as on GitHub Pages.
PREFIX = "/some/project/"
# The browser takes this name for 127.0.0.1, but does not trust it as it does that address.
LAN_HOST = "lan.test"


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
        # For each file, the `Handler` methods that answer its next requests, or their statuses.
        self.faults = defaultdict(list)
        self.offline = False
        self.takes_ranges = True
        self.password = None
        self.requested = []
        self.requests = []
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

    def publish(self, model, name, data):
        """Serve a model's file with that content, and a manifest that agrees."""
        manifest = f"{model}kilnlm.json"
        self.replaced[model + name] = data
        entry = {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        self.edit_json(manifest, files=json.loads(self.read(manifest))["files"] | {name: entry})

    def edit_plan(self, model, edit, target="webgpu"):
        plan = json.loads(self.read(f"{model}{target}/plan.json"))
        edit(plan)
        self.publish(model, f"{target}/plan.json", json.dumps(plan).encode())

    def reshard(self, model, count):
        """Deal the model's tensors out to that many shards, and return their names."""
        manifest = f"{model}kilnlm.json"
        tensors = json.loads(self.read(manifest))["tensors"]
        names = [f"weights/part{index}" for index in range(count)]
        shards = {name: bytearray() for name in names}
        for index, tensor in enumerate(tensors.values()):
            name, start = names[index % count], tensor["offset"]
            data = self.read(model + tensor["file"])[start : start + tensor["bytes"]]
            tensor.update(file=name, offset=len(shards[name]))
            shards[name] += data
        self.edit_json(manifest, tensors=tensors)
        for name, data in shards.items():
            self.publish(model, name, bytes(data))
        return [model + name for name in names]

    def add_clock(self, setup=""):
        """As `add_probe`, with clock_probe.js too."""
        self.add_probe(Path(__file__).with_name("clock_probe.js").read_text() + setup)

    def add_probe(self, setup=""):
        """Put gpu_probe.js, then `setup`, in front of the runtime. A worker gets them too, unlike an init script."""
        probe = Path(__file__).with_name("gpu_probe.js").read_bytes()
        self.replaced["kilnlm.js"] = b"%s\n%s;\n%s" % (probe, setup.encode(), (self.folder / "kilnlm.js").read_bytes())


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        name = path.removeprefix(PREFIX) or "index.html"
        self.server.requested.append(name)
        self.server.requests.append((name, urlsplit(self.path).query, self.headers))
        body = self.server.read(name) if path.startswith(PREFIX) else None
        faults = self.server.faults[name]
        with contextlib.suppress(ConnectionError):
            if name.startswith("models/") and self.server.offline:
                return
            if name.startswith("models/") and self.headers["Authorization"] != self.server.password:
                self.send_error(401)
            elif body is None:
                self.send_error(404)
            elif not faults:
                self.send(name, body)
            elif isinstance(faults[0], int):
                self.send_head(faults.pop(0), name, 0, {"Retry-After": "7"})
            else:
                getattr(self, faults.pop(0))(name, body)

    def send(self, name, body, share=1.0, stall=False):
        """Send that share of the body, having promised all of it."""
        start = int(self.headers.get("Range", "0").strip("bytes=-")) if self.server.takes_ranges else 0
        span = {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
        body = body[start:]
        self.send_head(206 if start else 200, name, len(body), span)
        self.wfile.write(body[: len(body) // 2])
        if stall or name in self.server.stalled:
            self.server.resume.wait()
        self.wfile.write(body[len(body) // 2 : int(share * len(body))])

    def send_head(self, status, name, size, headers):
        self.send_response(status)
        self.send_header("Content-Type", mimetypes.guess_type(name)[0] or "application/octet-stream")
        self.send_header("Content-Length", str(size))
        for header, value in (self.server.headers | headers).items():
            self.send_header(header, value)
        self.end_headers()

    def cut(self, name, body):
        self.send(name, body, share=0.5)

    def stall(self, name, body):
        self.send(name, body, stall=True)

    def hang_up(self, name, body):
        pass

    def flip(self, name, body):
        self.send(name, body[:-1] + bytes([body[-1] ^ 1]))

    def shorten(self, name, body):
        self.send(name, body[:-100])

    def lengthen(self, name, body):
        self.send(name, body + b"0")

    def log_in(self, name, body):
        self.send("login.html", b"<!doctype html>Welcome to the hotel")

    def log_message(self, *arguments):
        pass
