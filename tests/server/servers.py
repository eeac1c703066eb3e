"""Real servers on loopback: in a thread, where a test can reach into the engine, or as the command."""

import http.client
import json
import re
import socket
import threading
import time
from contextlib import closing, contextmanager

from prometheus_client.parser import text_string_to_metric_families

import kilnlm
from commands import started
from kilnlm.server.access import Access
from kilnlm.server.listener import Server, listen
from kilnlm.server.service import Service

PATIENCE = 60
HELLO = [{"role": "user", "content": "Hello there"}]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Address:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def client(self, api_key="none"):
        import openai

        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=api_key, max_retries=0, timeout=PATIENCE)

    def call(self, path, body=None, headers=(), method=None):
        """The response, with its `content`. The path is sent as it is."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            connection.request(method or ("GET" if body is None else "POST"), path, data, dict(headers))
            response = connection.getresponse()
            response.content = response.read()
        return response

    def refusal(self, *arguments, **options):
        response = self.call(*arguments, **options)
        error = json.loads(response.content)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error | {"status": response.status}

    def begin(self, path, body, headers=()):
        """A socket that has sent a request."""
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE)
        connection.sendall(request_bytes(path, body, headers))
        return connection

    def metrics(self, headers=()):
        families = text_string_to_metric_families(self.call("/metrics", None, headers).content.decode())
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([each.name.removeprefix("kilnlm_"), *each.labels.values()]): each.value for each in samples}

    def wait_for(self, **wanted):
        deadline = time.monotonic() + PATIENCE
        while (found := {name: now[name] for now in [self.metrics()] for name in wanted}) != wanted:
            assert time.monotonic() < deadline, found
            time.sleep(0.01)

    def wait_until_idle(self):
        self.wait_for(queue_length=0, requests_running=0, requests_waiting=0, cache_pages_in_use=0)


def request_bytes(path, body, headers=()):
    data = json.dumps(body).encode()
    headers = {"Host": "127.0.0.1", "Connection": "close", "Content-Length": len(data), **dict(headers)}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + data


def read_to_end(connection):
    with connection, connection.makefile("rb") as file:
        return file.read()


@contextmanager
def in_thread(artifact, max_queue=256, **access):
    access = Access(**access)
    with kilnlm.load(artifact, "cpu", threads=1) as model, listen("127.0.0.1", 0, access) as listener:
        address = Address(listener.getsockname()[1])
        address.model, address.server = model, Server(Service(model, max_queue), access)
        thread = threading.Thread(target=address.server.run, args=([listener],))
        thread.start()
        try:
            yield address
        finally:
            address.server.should_exit = True
            thread.join()


@contextmanager
def as_command(artifact, *options):
    with started("serve", artifact, "--port", 0, "--device", "cpu", "--threads", 1, *options) as process:
        match = re.search(r"http://127\.0\.0\.1:(\d+)/v1", process.stdout.readline())
        assert match, process.stderr.read()
        address = Address(int(match[1]))
        address.process = process
        assert address.call("/health").status == 200
        yield address


@contextmanager
def held(owner, name):
    """Calls of a method wait for a permit each, until the block ends."""
    permits, original = threading.Semaphore(0), getattr(owner, name)
    permits.reached, over = threading.Event(), threading.Event()

    def wait_first(*arguments):
        permits.reached.set()
        while not (over.is_set() or permits.acquire(timeout=0.01)):
            pass
        return original(*arguments)

    setattr(owner, name, wait_first)
    try:
        yield permits
    finally:
        delattr(owner, name)
        over.set()
