"""How time and memory grow at ten times the prompt, the reply and the turns, through Python, the CLI and HTTP.

The model has SmolLM2's tokenizer and one small random layer, so that the host's share shows. `host` is processor time
outside the kernels, the HTTP client's included. `heap` is the peak of what Python allocates.
"""

import argparse
import io
import json
import sys
import tempfile
import threading
import time
import tracemalloc
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from pydoc_data.topics import topics
from unittest.mock import patch

import kilnlm
from kilnlm.cli import main as command_line
from kilnlm.server.access import Access
from kilnlm.server.listener import Server, listen
from kilnlm.server.service import Service
from kilnlm.speculation import StepCosts

WORDS = " ".join(topics.values()).split()
# Words in each message, tokens in each reply, and turns. The first size of each is a usual one.
SIZES = {
    "prompt": [(700, 1, 1), (7000, 1, 1)],
    "reply": [(20, 200, 1), (20, 2000, 1)],
    "turns": [(20, 20, 10), (20, 20, 100)],
}
CONTEXT = 16384
PLAIN = {"ignore_eos": True, "seed": 0}
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
OPTIONS = PLAIN | PENALTIES | {"stop": ["The end.", "\n\nUser:"], "logprobs": True, "top_logprobs": 5}
ENDLESS = {"type": "object", "properties": {"a": {"type": "array", "items": {"type": "integer"}, "minItems": 5000}}}
ENDLESS["required"] = ["a"]
SCHEMA = {"seed": 0, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": ENDLESS}}}
TOOLS = {"seed": 0, "tools": [{"type": "function", "function": {"name": "f", "parameters": ENDLESS}}]}
TOOLS["tool_choice"] = "required"


def make_artifact(folder):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

    from kilnlm_compile.pipeline import compile_model

    set_seed(0)
    name, heads = "HuggingFaceTB/SmolLM2-135M-Instruct", {"num_attention_heads": 1, "num_key_value_heads": 1}
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": CONTEXT}
    with tempfile.TemporaryDirectory() as checkpoint:
        AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name, **heads, **sizes)).save_pretrained(checkpoint)
        AutoTokenizer.from_pretrained(name).save_pretrained(checkpoint)
        compile_model(checkpoint, folder, targets=["cpu"], context=CONTEXT, calibrate=False)


def converse(ask, lines, tokens):
    messages = []
    for line in lines:
        messages.append({"role": "user", "content": line})
        messages.append({"role": "assistant", "content": ask(messages, tokens)})


def python(options, model, lines, tokens):
    converse(lambda messages, n: "".join(c.text for c in model.chat(messages, max_tokens=n, **options)), lines, tokens)


def command(model, lines, tokens):
    """`run` for one turn and `chat` for more, on the model that is already loaded."""
    verb = ["chat"] if lines[1:] else ["run", "--prompt", lines[0]]
    with (
        patch("kilnlm.cli.arguments.load_model", return_value=model),
        patch.object(model, "close"),
        patch("sys.stdin", io.StringIO("\n".join(lines))),
        redirect_stdout(io.StringIO()),
        redirect_stderr(io.StringIO()) as log,
    ):
        if command_line([*verb, "MODEL", "--max-tokens", str(tokens), "--ignore-eos", "--seed", "0"]):
            sys.exit(log.getvalue())


def http(port, options, _, lines, tokens):
    def ask(messages, count):
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            body = json.dumps({"messages": messages, "max_tokens": count, **options})
            connection.request("POST", "/v1/chat/completions", body)
            if (response := connection.getresponse()).status != 200:
                sys.exit(response.read().decode())
            if not options.get("stream"):
                return json.load(response)["choices"][0]["message"]["content"]
            events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
            return "".join(event["choices"][0]["delta"].get("content", "") for event in events)

    converse(ask, lines, tokens)


@contextmanager
def serving(model):
    with listen("127.0.0.1", 0, access := Access(None, [], [])) as listener:
        server = Server(Service(model, 8), access)
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def measure(case, model, words, tokens, turns):
    """Seconds of the host and of the kernels, and bytes of heap."""
    lines = [" ".join(WORDS[turn * words :][:words]) for turn in range(turns)]
    kernels, submit = 0, type(model.device).submit

    def timed(*arguments):
        nonlocal kernels
        start = time.thread_time()
        submit(*arguments)
        kernels += time.thread_time() - start

    model.reset()
    with patch.object(type(model.device), "submit", timed):
        start = time.process_time()
        case(model, lines, tokens)
        host = time.process_time() - start - kernels
    model.reset()
    tracemalloc.start()
    case(model, lines, tokens)
    heap = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return host, kernels, heap


def report(name, case, model, kinds):
    case(model, ["Warm up."], 8)
    for kind in kinds:
        usual, large = (measure(case, model, *size) for size in SIZES[kind])
        figures = zip(("host", "kernels", "heap"), ("ms", "ms", "kB"), (1e3, 1e3, 1e-3), usual, large, strict=True)
        cells = (f"{title} {b * scale:6,.0f} {unit} ({b / a:4.1f}x)" for title, unit, scale, a, b in figures)
        print(f"{name:28}{kind:8}" + "   ".join(cells), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grow", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--keep", action="store_true", help="use the model that the last run compiled")
    options, folder = parser.parse_args(), Path(__file__).parents[1] / "build" / "growth"
    if not (options.keep and folder.exists()):
        make_artifact(folder)
    print("At ten times the size, and as a multiple of the usual size's:")
    load = partial(kilnlm.load, folder, "cpu", 1)
    with load() as model, serving(model) as port:
        cases = {"Python": partial(python, PLAIN), "command": command}
        cases["HTTP, options"] = partial(http, port, OPTIONS)
        cases["HTTP, options, streamed"] = partial(http, port, OPTIONS | {"stream": True})
        cases["HTTP, schema"] = partial(http, port, SCHEMA)
        cases["HTTP, tool call, streamed"] = partial(http, port, TOOLS | {"stream": True})
        for name, case in cases.items():
            report(name, case, model, options.grow)
    # As if guesses were free, or so small a model would make none.
    with patch.object(StepCosts, "observe", lambda costs, *_: vars(costs).update(plain_seconds=1e9, row=0)):
        with load() as model:
            report("lookup, penalties", partial(python, PLAIN | PENALTIES | {"top_k": 2}), model, options.grow)
        with load(draft=folder) as model:
            report("draft model", partial(python, PLAIN), model, options.grow)


if __name__ == "__main__":
    main()
