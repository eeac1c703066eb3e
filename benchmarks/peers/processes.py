"""Times kilnlm from outside: a command to its first token, and the server to its last."""

import json
import os
import re
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from kilnlm.bench.speed import greedy


def kilnlm_command(verb, artifact, threads):
    return [sys.executable, "-m", "kilnlm", verb, str(artifact), "--device", "cpu", "--threads", str(threads)]


def first_token(command):
    """Seconds from the start of a process to its first output, and its peak resident megabytes by its last."""
    start, seconds, peak = time.perf_counter(), None, None
    with tempfile.TemporaryFile() as log:
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log) as process:
            while os.read(process.stdout.fileno(), 65536):
                seconds = seconds or time.perf_counter() - start
                # The figure that `wait4` gives would include this process's memory, from before the `exec`.
                if match := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    peak = int(match[1]) * 1024 / 10**6
        if process.returncode or not peak:
            log.seek(0)
            sys.exit(f"{command[0]} failed: {log.read()[-500:].decode(errors='replace')}")
    return seconds, peak


@contextmanager
def server(artifact, threads):
    """Gives its port."""
    command = [*kilnlm_command("serve", artifact, threads), "--port", "0", "--no-speculate"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield int((re.search(r":(\d+)/v1", process.stdout.readline()) or sys.exit("The server did not start."))[1])
        finally:
            process.terminate()


def http_speed(port, prompts, tokens):
    """Bare sockets, since the client shares the server's cores. It reads each event as it comes, and parses later."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}, **greedy(tokens)}
    head = "POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nConnection: close\r\nContent-Length: "
    bodies = [json.dumps({"prompt": prompt, **streaming}) for prompt in prompts]
    answers = [bytearray() for _ in prompts]
    start = time.perf_counter()
    with selectors.DefaultSelector() as selector:
        for body, answer in zip(bodies, answers, strict=True):
            connection = socket.create_connection(("127.0.0.1", port))
            connection.sendall(f"{head}{len(body)}\r\n\r\n{body}".encode())
            selector.register(connection, selectors.EVENT_READ, (connection, answer))
        while selector.get_map():
            for key, _ in selector.select():
                connection, answer = key.data
                answer += (data := connection.recv(65536))
                if not data:
                    selector.unregister(connection)
                    connection.close()
    seconds = time.perf_counter() - start
    counts = [re.search(rb'"completion_tokens":(\d+)', answer) for answer in answers]
    if not all(counts):
        sys.exit(f"The server failed: {answers[counts.index(None)][-500:].decode()}")
    return sum(int(count[1]) for count in counts) / seconds
