"""64 clients of the real command, on a cache too small for them. A third of them keep hanging up."""

import asyncio
import json
import random
import re
import time

import pytest

from event_loops import in_own_loop
from servers import CHAT, COMPLETIONS, PATIENCE, as_command, request_bytes

CLIENTS = 64
MAX_GROWTH = 4 * 2**20
OPENINGS = ["The potter stacks the kiln in the evening. " * count for count in (1, 2, 6)]


def random_request(rng, longest):
    """Its path, its body, and how many tokens it must give, if that is known."""
    # Few different words, since the tokenizer remembers thousands, which would look like a leak.
    words = " ".join(rng.choices("abcdef", k=rng.randint(1, 30)))
    prompt = "".join(rng.sample([rng.choice(OPENINGS), words], 2))
    body = {"max_tokens": rng.randint(1, longest), "n": rng.choice([1, 1, 2]), "stream": rng.random() < 0.7}
    body |= {"stream_options": {"include_usage": True}, "seed": rng.getrandbits(32), "temperature": 1}
    kind, messages = rng.random(), [{"role": "user", "content": prompt}]
    if kind < 0.1:
        return CHAT, body | {"messages": messages, "response_format": {"type": "json_object"}}, None
    if kind < 0.2:
        return CHAT, body | {"messages": messages, "stop": "e", "repetition_penalty": 1.1}, None
    body["ignore_eos"], tokens = True, body["max_tokens"] * body["n"]
    if kind < 0.3:
        return COMPLETIONS, body | {"prompt": prompt, "echo": True, "logprobs": 1}, tokens
    return CHAT, body | {"messages": messages}, tokens


async def keep_asking(port, number, deadline, longest):
    rng, usual = random.Random(number), 0.5
    while (start := time.monotonic()) < deadline:
        path, body, tokens = random_request(rng, longest)
        data = request_bytes(path, body)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        hangs_up = number % 3 == 0 and rng.random() < 0.9
        writer.write(data[: rng.randrange(len(data))] if hangs_up and rng.random() < 0.1 else data)
        try:
            answer = await asyncio.wait_for(reader.read(), rng.uniform(0, usual) if hangs_up else PATIENCE)
        except TimeoutError:
            assert hangs_up, "A request is stuck."
            continue
        finally:
            rng.choice([writer.close, writer.transport.abort])()
        usual = time.monotonic() - start
        assert answer.startswith(b"HTTP/1.1 200"), answer
        assert (b"data: [DONE]" in answer) == body["stream"], answer[-300:]
        usage = json.loads(re.search(rb'"usage":(\{.*?\}\})', answer)[1])
        assert usage["completion_tokens"] == tokens or tokens is None


async def crowd(port, seconds, first, longest):
    deadline = time.monotonic() + seconds
    await asyncio.gather(*(keep_asking(port, first + number, deadline, longest) for number in range(CLIENTS)))


@pytest.mark.parametrize(("seconds", "longest"), [(2, 40), pytest.param(300, 280, marks=pytest.mark.thorough)])
def test_soak(tiny_artifact, seconds, longest):
    with as_command(tiny_artifact, "--cache-mb", 1) as server:
        files, memory = server.metrics()["process_open_fds"], []
        # Between the parts everything must have been given back.
        for part in range(parts := max(2, seconds // 30)):
            in_own_loop(crowd(server.port, seconds / parts, part * CLIENTS, longest))
            server.wait_until_idle()
            memory.append(server.metrics()["process_resident_memory_bytes"])
        server.wait_for(process_open_fds=files)
        metrics = server.metrics()
        server.process.terminate()
        assert "Traceback" not in server.process.communicate(timeout=PATIENCE)[1]
    counts = {
        name: int(count) for name, count in metrics.items() if re.match(r"(requests|preemptions|gen\w+)_total", name)
    }
    print(counts, "MB:", [round(size / 1e6, 1) for size in memory])
    assert {name.split()[-1] for name in counts if name.startswith("requests")} == {"200", "499"}
    assert memory[-1] - memory[(parts - 1) // 4] < MAX_GROWTH
    assert metrics["preemptions_total"] or seconds < 30
