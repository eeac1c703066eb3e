"""Total decode speed for several users: through `model.batch`, through `kilnlm serve`, and in llama.cpp.

    python benchmarks/serving.py ARTIFACT --gguf FILE --llama-batched-bench PROGRAM

The three take turns. Each user has a prompt of its own, already in the cache, so only decoding is timed. The HTTP
figure runs from the first connection to the last byte. llama.cpp's neither samples nor makes text.
"""

import argparse
import json
import re
import selectors
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

import kilnlm
from kilnlm.devices.cpu import default_threads

BATCH, HTTP = "kilnlm, model.batch", "kilnlm, streamed over HTTP"
# Until the last engine's workers have stopped spinning.
REST_SECONDS = 0.2


def options(tokens: int) -> dict:
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def batch_speed(model: kilnlm.Model, prompts: list[list[int]], tokens: int) -> float:
    start = time.perf_counter()
    replies = model.batch(model.generate(prompt, **options(tokens)) for prompt in prompts)
    return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)


def http_speed(port: int, prompts: list[list[int]], tokens: int) -> float:
    """Bare sockets, since the client shares the server's cores. It reads each event as it comes, and parses later."""
    streaming = {"stream": True, "stream_options": {"include_usage": True}, **options(tokens)}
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


def llama_speed(arguments: argparse.Namespace, flash_attention: str) -> float:
    context = arguments.users * (arguments.prompt_tokens + arguments.tokens)
    flags = {"-m": arguments.gguf, "-t": arguments.threads, "-ngl": 0, "-fa": flash_attention, "-c": context}
    flags |= {"-npp": arguments.prompt_tokens, "-ntg": arguments.tokens, "-npl": arguments.users}
    line = [
        arguments.llama_batched_bench,
        "--output-format",
        "jsonl",
        *(str(x) for pair in flags.items() for x in pair),
    ]
    done = subprocess.run(line, capture_output=True, text=True, errors="replace", check=False)
    if not (match := re.search(r'"speed_tg": ([\d.]+)', done.stdout)):
        sys.exit(f"{line[0]} gave no result: {done.stderr[-500:]}")
    return float(match[1])


@contextmanager
def server(arguments: argparse.Namespace) -> Iterator[int]:
    line = [sys.executable, "-m", "kilnlm", "serve", arguments.artifact, "--port", "0", "--no-speculate"]
    line += ["--device", arguments.device, "--threads", str(arguments.threads)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True) as process:
        try:
            match = re.search(r":(\d+)/v1", process.stdout.readline()) or sys.exit("The server did not start.")
            yield int(match[1])
        finally:
            process.terminate()


def take_turns(engines: dict[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Every other round runs backwards, so that none always follows the same one."""
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for number in range(rounds):
        for name in list(engines)[:: (-1) ** number]:
            time.sleep(REST_SECONDS)
            speeds[name].append(engines[name]())
    return speeds


def report(speeds: dict[str, list[float]]) -> None:
    def row(name: str, values: list[float], form: str) -> None:
        print(f"| {name} | {statistics.median(values):{form}} | {min(values):{form}} to {max(values):{form}} |")

    def ratios(ours: str, theirs: str) -> list[float]:
        return [a / b for a, b in zip(speeds[ours], speeds[theirs], strict=True)]

    print("| Tokens a second, and ratios within a round | Median | Range |\n|---|---|---|")
    for name, values in speeds.items():
        row(name, values, ".0f")
    row("cost of HTTP", [1 - ratio for ratio in ratios(HTTP, BATCH)], ".1%")
    if peers := [name for name in speeds if name not in (BATCH, HTTP)]:
        best = max(peers, key=lambda name: statistics.median(speeds[name]))
        for name in BATCH, HTTP:
            row(f"{name}, over llama.cpp's better", ratios(name, best), ".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact")
    parser.add_argument("--gguf", help="the same model, for llama.cpp on the CPU")
    parser.add_argument("--llama-batched-bench", default="llama-batched-bench", metavar="PROGRAM")
    parser.add_argument("--device", default="cpu")
    counts = {"users": 8, "prompt-tokens": 32, "tokens": 128, "rounds": 9, "threads": default_threads()}
    for name, default in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    arguments = parser.parse_args()

    with (
        kilnlm.load(arguments.artifact, arguments.device, arguments.threads, cache_mb=1024, speculate=False) as model,
        server(arguments) as port,
    ):
        shape = arguments.users, arguments.prompt_tokens
        prompts = np.random.default_rng(0).integers(model.engine.vocab_size, size=shape).tolist()
        engines = {
            BATCH: partial(batch_speed, model, prompts, arguments.tokens),
            HTTP: partial(http_speed, port, prompts, arguments.tokens),
        }
        take_turns(engines, 1)
        for setting in ("off", "on") if arguments.gguf else ():
            engines[f"llama.cpp, flash attention {setting}"] = partial(llama_speed, arguments, setting)
        name, hardware = model.artifact.manifest["name"], model.device.description
        print(
            f"{name} on {hardware}: {arguments.users} users, {arguments.tokens} tokens each, {arguments.rounds} rounds"
        )
        report(take_turns(engines, arguments.rounds))


if __name__ == "__main__":
    main()
