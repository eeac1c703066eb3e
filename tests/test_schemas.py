"""Whatever a grammar lets through, an independent validator accepts."""

import functools
import random
import subprocess
import sys

import pytest

from kilnlm import KilnError
from structured_cases import held_to, in_node, in_python, random_schema, request, validate
from text_cases import MODELS, toy_files, toy_generator

FORMATS = ["date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid"]
INTEGER = {"type": "integer"}
SHARED = [
    {},
    *({"type": "string", "format": name} for name in FORMATS),
    {"type": "number", "exclusiveMinimum": 0.1, "exclusiveMaximum": 0.15},
    {"type": "number", "minimum": 1e-8, "maximum": 1e-7},
    {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1},
    {"type": "object", "properties": {"a": False, "b": {"$ref": "#"}}, "required": ["c"]},
    {"allOf": [{"type": "array", "maxItems": 0}]},
    {"oneOf": [INTEGER, {"type": "string"}]},
    {"type": "string", "format": "date-time", "pattern": "^20(23|24)-02-.*Z$"},
    {"type": "string", "format": "email", "pattern": "@a\\.com$"},
    {"type": "string", "pattern": "^[a-c ]+$", "minLength": 3, "maxLength": 1000},
    {"type": "string", "format": "ipv4", "minLength": 9, "maxLength": 10},
]
ONLY_PYTHON = {
    "multipleOf": INTEGER | {"multipleOf": 7},
    "allOf": {"allOf": [{"properties": {name: INTEGER}, "required": [name], "type": "object"} for name in "ab"]},
    "patternProperties": {"type": "object", "patternProperties": {"^a": INTEGER}, "additionalProperties": False},
    "maxProperties": {"type": "object", "maxProperties": 1},
    "maxLength": {"type": "string", "format": "uri", "maxLength": 2083},
    "minimum": {"$ref": "#/$defs/a", "minimum": 5, "$defs": {"a": INTEGER}},
}


def files(model="byte_level"):
    return toy_files(model, format="plain")


def check_samples(run, model, schemas, each):
    asked = [schema for schema in schemas for _ in range(each)]
    answers = run((files(model), [request(response_format=held_to(schema), max_tokens=200) for schema in asked]))
    for schema, answer in zip(asked, answers, strict=True):
        assert "error" not in answer, schema
        if answer["finish_reason"] == "stop":
            validate(answer["text"], schema)
    assert sum(answer["finish_reason"] == "stop" for answer in answers) > 0.8 * len(asked)


@pytest.mark.parametrize("run", [in_python, in_node])
@pytest.mark.parametrize(
    ("model", "count", "each"),
    [("byte_level", 30, 3), *(pytest.param(model, 300, 10, marks=pytest.mark.thorough) for model in MODELS)],
)
def test_random_replies_are_valid(run, model, count, each):
    rng = random.Random(0)
    check_samples(run, model, SHARED + [random_schema(rng) for _ in range(count)], each)


def test_python_enforces_more():
    check_samples(in_python, "byte_level", ONLY_PYTHON.values(), 10)


def test_schemas_at_the_limits_are_taken_and_others_refused_by_name():
    def nested(depth):
        return functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(depth - 1), INTEGER)

    def chain(length):
        links = {str(at): {"type": "array", "items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(1, length)}
        return {"$ref": "#/$defs/1", "$defs": links | {str(length): INTEGER}}

    def wide(count):
        return {"properties": {f"p{at}": INTEGER for at in range(count)}}

    taken = [nested(64), chain(126), wide(1000), {"enum": list(range(1000))}, {"type": "string", "maxLength": 10**12}]
    refused = {
        "nested more than 64 deep": nested(65),
        "more than 250 deep": chain(127),
        "more than 1000 parts": wide(1001),
        "'enum' is longer than 2000": {"enum": list(range(2001))},
        "'pattern' is longer than 1000": {"pattern": "a?" * 501},
        "longer than 100000 characters": {"description": "a" * 100_000},
        "is longer than": {"enum": list(range(200_000))},
    }
    not_in_python = {"'pattern' occurs more than 8": {"allOf": [{"pattern": f"a{at}"} for at in range(9)]}}
    not_in_node = {f"'{name}'": schema for name, schema in ONLY_PYTHON.items()}
    not_in_node["too many states"] = {"pattern": "^a.*$", "maxLength": 255}
    not_in_node["'pattern' is nested"] = {"pattern": "(" * 33 + ")" * 33}
    for run, also in [(in_python, not_in_python), (in_node, not_in_node)]:
        schemas = [*taken, *refused.values(), *also.values()]
        answers = run((files(), [request(response_format=held_to(schema), max_tokens=8) for schema in schemas]))
        assert [answer.get("error") for answer in answers[: len(taken)]] == [None] * len(taken)
        for reason, answer in zip(refused | also, answers[len(taken) :], strict=True):
            assert reason in answer["error"]


def test_any_value_anywhere_is_taken_or_refused_cleanly():
    rng = random.Random(0)
    values = [None, True, 0, -1, 2.5, 1e300, "", "#", "a", "object", "\ud800", [], [[]], ["a"], [{}], {}, {"a": 1}]
    keywords = ["type", "properties", "required", "items", "prefixItems", "minItems", "maxItems", "$ref", "anyOf"]
    keywords += ["oneOf", "allOf", "enum", "const", "pattern", "format", "minimum", "additionalProperties", "maxLength"]
    requests = []
    for _ in range(150):
        schema = {name: rng.choice(values) for name in rng.sample(keywords, rng.randint(1, 2))}
        function = {"name": "f", rng.choice(["name", "parameters", "strict", "description"]): rng.choice(values)}
        tools = [{"type": "function", "function": rng.choice([function, {"name": "f", "parameters": schema}])}]
        options = (
            {"response_format": held_to(schema)} if rng.random() < 0.5 else {"tools": tools, "tool_choice": "required"}
        )
        odd = (
            {rng.choice(["response_format", "tools", "tool_choice"]): rng.choice(values[1:])}
            if rng.random() < 0.2
            else {}
        )
        requests.append(request([5, 271] if odd else None, max_tokens=1, **options | odd))
    for run in (in_python, in_node):
        errors = [answer.get("error") for answer in run((files(), requests))]
        assert None in errors
        assert [error for error in errors if error and ("XGrammar" in error or "panic" in error)] == []


def test_values_that_json_lacks_are_refused():
    cycle = {"anyOf": []}
    cycle["anyOf"] += [cycle, cycle]
    for schema in [{"maximum": float("nan")}, {"const": b"a"}, cycle]:
        with pytest.raises(KilnError, match="The schema of response_format is"):
            toy_generator("byte_level").reply("Hi", {"response_format": held_to(schema)})


def test_llguidance_is_imported_only_for_a_schema():
    script = "import sys, kilnlm.model, kilnlm.generation; assert 'llguidance' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
