"""Runs the same requests in both runtimes. With no scripted `reply`, tokens are drawn at random from the mask."""

import json
import random
import subprocess

import numpy as np
from jsonschema import Draft202012Validator
from tokenizers import Tokenizer

from kilnlm import KilnError
from kilnlm.generation import Generator
from kilnlm.reply import join_chunks
from kilnlm.sampling import Draw
from text_cases import ROOT

MESSAGES = [{"role": "user", "content": "Hi"}]


def request(reply=None, messages=MESSAGES, **options):
    return {"messages": messages, "options": options, "reply": reply}


def held_to(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def validate(text, schema):
    validator = Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)
    assert [error.message for error in validator.iter_errors(json.loads(text))] == [], (text, schema)


def in_python(*jobs):
    """A job is a model's files and its requests. Gives one answer for each request."""
    rng, answers = np.random.default_rng(0), []
    for files, requests in jobs:
        generator, weights = Generator(*files), np.array(_weights(files))
        for one in requests:
            try:
                answers.append(
                    _answer(generator.chat_reply(one["messages"], one["options"]), one["reply"], weights, rng)
                )
            except KilnError as error:
                answers.append({"error": str(error)})
    return answers


def in_node(*jobs):
    inputs = [{"files": files, "weights": _weights(files), "requests": requests} for files, requests in jobs]
    command = ["node", "--import", "tsx", "runtime_web/test/structured_driver.ts"]
    answer = subprocess.run(command, input=json.dumps(inputs).encode(), cwd=ROOT, stdout=subprocess.PIPE, check=True)
    return json.loads(answer.stdout)


def random_schema(rng: random.Random, depth=0):
    """Of keywords that both runtimes enforce. Some value always fits."""
    low = rng.choice([0, 1, -1, rng.randint(-2000, 2000), round(rng.uniform(-20, 20), rng.randrange(4))])
    high = low + rng.choice([2, 9, 150, 10**6])
    bounds = [(rng.choice(["minimum", "exclusiveMinimum"]), low), (rng.choice(["maximum", "exclusiveMaximum"]), high)]
    least = rng.randrange(3)
    names = rng.sample(["a", "ab", "b", "", "é", 'q"', "1", "type"], rng.randrange(4))

    def inner():
        return random_schema(rng, depth + 1)

    match rng.randrange(5) if depth > 1 else rng.randrange(9):
        case 0 | 1:
            return {"type": rng.choice(["integer", "number", ["number", "null"]])} | dict(rng.sample(bounds, least))
        case 2:
            return {"type": "string", "minLength": least, "maxLength": least + rng.randrange(3)}
        case 3:
            atoms = rng.choices(
                [r"\d", "[a-c]", "[^a]", ".", r"\.", "(x|yz|)", "(ab|ac|db|d)", "a", "é", "[à-ÿ😀]", r"\w", r"\\", '"'],
                k=3,
            )
            return {
                "type": "string",
                "pattern": f"^{''.join(a + rng.choice(['', '?', '{2}', '{0,2}', '*', '+']) for a in atoms)}$",
            } | ({"maxLength": 5 + least} if least else {})
        case 4:
            if least:
                return {"enum": ["".join(rng.choices("abc", k=rng.randint(1, 4))) for _ in range(12)]}
            return {"enum": rng.sample([None, True, 1, -2.5, "", "a\n", "😀/", [1, "a"], {"a": {}}], 3)}
        case 5:
            return {"anyOf": [inner(), inner()]}
        case 6:
            counts = {"minItems": least, "maxItems": least + rng.randrange(3)}
            return {"type": "array", "items": inner(), **counts} | rng.choice([{}, {"prefixItems": [inner(), inner()]}])
    members = {"properties": {name: inner() for name in names}, "required": [n for n in names if rng.random() < 0.5]}
    return {"type": "object", **members} | rng.choice([{}, {"additionalProperties": rng.choice([False, inner()])}])


def _answer(reply, script, weights, rng):
    constraint, chunks = reply.request.constraint, []
    while True:
        if script:
            token = script[len(chunks)]
        else:
            allowed = np.unpackbits(constraint.mask().view(np.uint8), bitorder="little")[: len(weights)]
            sums = (weights * allowed).cumsum()
            token = int(sums.searchsorted(rng.random() * sums[-1], "right"))
        chunks.append(reply.push(Draw(token)))
        if chunks[-1].finish_reason:
            break
        if constraint:
            constraint.accept(token)
    whole = join_chunks(chunks)
    calls = [call["function"] for call in whole.tool_calls]
    return {"prompt": reply.request.prompt, "text": whole.text, "calls": calls, "finish_reason": whole.finish_reason}


def _weights(files):
    """Tokens that close something are favoured, so that most replies end."""
    manifest, tokenizer = files[0], Tokenizer.from_str(files[1])
    texts = tokenizer.decode_batch([[token] for token in range(manifest["spec"]["vocab_size"])])
    weights = [15 if text in list('"]},') else 1 if text.isascii() else 0.2 for text in texts]
    return [5 if token in manifest["stop_token_ids"] else weight for token, weight in enumerate(weights)]
