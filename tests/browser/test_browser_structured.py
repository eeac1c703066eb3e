"""Schemas and tools in Chromium, under a policy that forbids `eval` and every other origin."""

import pytest
from runtime_page import Runtime, assert_refused

from structured_cases import MESSAGES, held_to, validate

POLICY = "default-src 'self'; img-src data:; script-src 'self' 'wasm-unsafe-eval'"
SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "integer", "minimum": 3, "maximum": 70}, "b": {"type": "string", "maxLength": 4}},
    "required": ["a", "b"],
}


@pytest.mark.parametrize("worker", [True, pytest.param(False, marks=pytest.mark.thorough)])
def test_a_schema_is_enforced_by_files_that_load_only_then(page, serve, tiny_site, worker):
    server = serve(tiny_site)
    server.headers["Content-Security-Policy"] = POLICY
    runtime = Runtime(page, server, worker, device="wasm").load()

    def fetched():
        return [name for name in server.requested if name in ("structured.js", "xgrammar.js")]

    def create(**request):
        return runtime.run("(request) => model.chat.completions.create(request)", {"messages": MESSAGES} | request)

    create(max_tokens=1)
    assert fetched() == []
    request = {"messages": MESSAGES, "response_format": held_to({"not": SCHEMA})}
    assert_refused(
        runtime.run("(request) => failure(model.chat.completions.create(request))", request), "KilnError", "'not'"
    )
    assert fetched() == ["structured.js"]
    for choice in create(response_format=held_to(SCHEMA), n=3, temperature=1, seed=0)["choices"]:
        assert choice["finish_reason"] == "stop"
        validate(choice["message"]["content"], SCHEMA)
    assert fetched() == ["structured.js", "xgrammar.js"]
