"""The choice of variants in Chromium, whose software adapter has subgroups of four."""

import json

import numpy as np
from runtime_page import MODEL, Runtime

from plan_edits import decode_only, prefer, spoil

LOGITS = "async (ids) => JSON.stringify((await model.logits(ids)).map((row) => [...row]))"
DAMAGE = """async () => {
  const cache = await caches.open("kilnlm-choices");
  for (const key of await cache.keys()) await cache.put(key, Response.json({ "down.q4/1": null }));
}"""


def serve_edited(serve, tiny_site, edit):
    server = serve(tiny_site)
    server.add_probe()
    server.edit_plan(MODEL, edit)
    return server


def test_wrong_variants_are_dropped_and_the_rest_match_python(page, serve, tiny_site, reference):
    def edit(plan):
        decode_only(plan)
        prefer(plan, "subgroup")
        spoil(plan, "down.q4/1", "subgroup", "quadSwapX", "quadSwapY")
        spoil(plan, "qkv.q4/1", "subgroup", "let ", "lot ")

    runtime = Runtime(page, serve_edited(serve, tiny_site, edit), worker=True).load()
    choices = runtime.run("model.info.choices")
    assert {name: outcome["variant"] for name, outcome in choices.items() if outcome["wrong"]} == {
        "down.q4/1": "int8",
        "qkv.q4/1": "int8",
    }
    assert choices["gate_up.q4/1"]["variant"] == "subgroup"
    expected = reference.logits([5])
    assert np.linalg.norm(json.loads(runtime.run(LOGITS, [5])) - expected) < 0.03 * np.linalg.norm(expected)


def test_a_choice_is_remembered_and_a_damaged_record_is_made_again(page, serve, tiny_site):
    def edit(plan):
        [launch] = [each for each in plan["stages"]["layers"][0]["launches"] if each.get("choice") == "down.q4/1"][:1]
        plan["stages"] = {"layers": [{"launches": [launch]}]}
        plan["choices"] = {"down.q4/1": plan["choices"]["down.q4/1"]}

    runtime = Runtime(page, serve_edited(serve, tiny_site, edit), worker=False)

    def checks_at_load():
        assert runtime.load().run("model.info.choices['down.q4/1'].variant") == "portable"
        return runtime.on_gpu_thread("probe.counts.dispatches")

    assert (checks_at_load(), checks_at_load()) == (1, 0)
    runtime.run(DAMAGE)
    assert checks_at_load() == 1
    runtime.server.add_probe(
        "delete globalThis.caches; CacheStorage.prototype.open = CacheStorage.prototype.match = null"
    )
    assert checks_at_load() == 1
