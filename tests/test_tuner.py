"""The tuner's decisions, on a GPU whose results and times are scripted."""

import itertools
import json
import math

import pytest

from kilnlm import KilnError
from kilnlm.devices.startup import BUDGET_SECONDS, start
from kilnlm.tuning.records import records_of
from kilnlm_compile.kernels.state import state_layout

LAYERS = 3


def launch(kernel, *buffers, **more):
    return {"kernel": kernel, "buffers": list(buffers), "groups": 1, "rows_per_group": 1, **more}


def make_plan(choices=("first",)):
    """`plain` is one launch, and the others prepare their input first."""
    variants = [
        {"name": "plain", "needs": [], "launches": [launch("plain", "weights.0", "out")]},
        *(
            {"name": name, "needs": needs, "launches": [launch("prepare", "spare"), launch(name, "weights.0", "out")]}
            for name, needs in {"quick": ["subgroups"], "exotic": ["unheard of"]}.items()
        ),
    ]
    expected = {"buffer": "out", "half": False, "at": [0], "step": 1.0, "values": [0]}
    check = {"rows": 1, "depth": 0, "fills": [], "expected": [expected]}
    launches = [launch("plain", f"w{n}", "hidden", choice=name) for name in choices for n in range(LAYERS)]
    launches[0]["ends_submit"] = True
    return {
        "buffers": {f"w{n}": {"bytes": 16, "tensors": []} for n in range(LAYERS)} | {"hidden": {"tensors": []}},
        "kernels": {name: {"source": name} for name in ("plain", "prepare", "quick", "exotic")},
        "stages": {"layers": [{"launches": launches}]},
        "state": state_layout(1, 1),
        "choices": {name: {"variants": variants, "rows": 1, "depth": 0, "check": check} for name in choices},
    }


class ScriptedGpu:
    description = identity = "scripted"
    features = frozenset({"subgroups"})
    software = False
    sample_seconds = 0.004

    def __init__(self, wrong=(), refused=(), **seconds):
        """A kernel's seconds may be a list, which its runs go round."""
        self.wrong, self.refused = wrong, refused
        self.seconds = {
            name: itertools.cycle(each if isinstance(each, list) else [each]) for name, each in seconds.items()
        }
        self.clock, self.ran, self.loaded, self.cleared = 0.0, [], set(), set()

    def load(self, kernels):
        self.loaded |= kernels.keys()
        return {name: "a syntax error" for name in kernels if name in self.refused}

    def run(self, state, launches, rows):
        self.ran += launches
        last = launches[-1]["kernel"]
        seconds = next(self.seconds.get(last, itertools.repeat(1e-4))) * sum(
            each["kernel"] == last for each in launches
        )
        self.clock += seconds
        return seconds

    def read(self, buffer, size):
        return lambda: b"\xff" * size if self.ran[-1]["kernel"] in self.wrong else bytes(size)

    def clear(self, buffer):
        self.cleared.add(buffer)

    def bind(self, stages):
        self.launches = stages["layers"][0]["launches"]


@pytest.fixture
def choose(monkeypatch, tmp_path):
    monkeypatch.setenv("KILNLM_CACHE", str(tmp_path))

    def choose(gpu, plan=None, budget=None):
        monkeypatch.setattr("kilnlm.tuning.tuner.perf_counter", lambda: gpu.clock)
        return start(gpu, plan or make_plan(), None, budget)

    return choose


def test_a_faster_variant_takes_the_place_of_every_use(choose):
    gpu = ScriptedGpu(plain=1e-4, quick=5e-5)
    assert choose(gpu) == {"first": {"variant": "quick", "wrong": [], "microseconds": {"plain": 100, "quick": 50}}}
    first, second, *rest = gpu.launches
    assert (first, second) == (launch("prepare", "spare"), launch("quick", "w0", "hidden", ends_submit=True))
    assert [each["buffers"][0] for each in rest] == ["spare", "w1", "spare", "w2"]
    assert {each["buffers"][0] for each in gpu.ran if each["kernel"] == "quick"} == {"w0", "w1", "w2"}
    assert "exotic" not in gpu.loaded and "hidden" in gpu.cleared


@pytest.mark.parametrize("quick", [0.99e-4, [5e-5, 1.1e-4, 1.1e-4]], ids=["barely faster", "lucky once"])
def test_noise_does_not_win(choose, quick):
    assert choose(ScriptedGpu(plain=1e-4, quick=quick))["first"]["variant"] == "plain"


@pytest.mark.parametrize("fault", ["wrong", "refused"])
def test_a_faulty_variant_is_dropped_even_if_it_is_the_portable_one(choose, fault):
    for bad, good in itertools.permutations(["plain", "quick"]):
        outcome = choose(ScriptedGpu(**{fault: [bad], bad: 1e-6}), budget=math.inf)["first"]
        assert (outcome["variant"], outcome["wrong"]) == (good, [bad])


def test_a_device_with_no_right_variant_is_refused_and_not_remembered(choose):
    with pytest.raises(KilnError, match="scripted cannot run first: a syntax error"):
        choose(ScriptedGpu(refused=["plain"], wrong=["quick"]))
    assert not records_of(make_plan())


def test_a_slow_gpu_keeps_to_the_budget_and_still_checks_what_it_will_use(choose):
    gpu, names = ScriptedGpu(plain=0.2, quick=0.1), list("abcdef")
    outcomes = choose(gpu, make_plan(names))
    untimed = [name for name in names if not outcomes[name]["microseconds"]]
    assert outcomes["a"]["variant"] == "quick" and untimed
    assert {outcomes[name]["variant"] for name in untimed} == {"plain"}
    assert gpu.clock <= BUDGET_SECONDS + 0.2 * (1 + len(untimed))


@pytest.mark.parametrize("plain", [0.2, 5])
def test_later_loads_finish_what_the_budget_cut_short(choose, plain):
    plan = make_plan("abcdef")
    for _ in plan["choices"]:
        outcomes = choose(ScriptedGpu(plain=plain, quick=0.1), plan)
    assert {outcome["variant"] for outcome in outcomes.values()} == {"quick" if plain < BUDGET_SECONDS else "plain"}
    assert choose(last := ScriptedGpu(), plan) == outcomes and not last.ran


def test_a_software_adapter_compiles_and_checks_only_what_it_will_use(choose):
    gpu = ScriptedGpu(quick=1e-6)
    gpu.software = True
    assert choose(gpu)["first"]["variant"] == "plain"
    assert gpu.loaded == {"plain"} and len(gpu.ran) == 1


def test_the_choice_is_remembered_for_one_driver_and_one_plan(choose):
    chosen, again, updated = choose(ScriptedGpu(quick=1e-6)), ScriptedGpu(), ScriptedGpu()
    assert choose(again) == chosen and not again.ran
    updated.identity += ", a later driver"
    assert choose(updated)["first"]["variant"] == "plain"
    changed = make_plan()
    changed["kernels"]["quick"]["source"] += " "
    assert choose(ScriptedGpu(), changed)["first"]["variant"] == "plain"
    assert len(records_of(make_plan())) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:-9],
        lambda text: "[]",
        lambda text: text.replace('"variant": "quick"', '"variant": "exotic"'),
        lambda text: text.replace('"wrong": []', '"wrong": ["quick"]'),
        lambda text: text.replace('"wrong": []', '"wrong": [[]]'),
        lambda text: json.dumps(json.loads(text) | {"choices": {}}),
    ],
)
def test_a_damaged_record_is_made_again(choose, tmp_path, damage):
    choose(ScriptedGpu(quick=1e-6))
    [path] = tmp_path.rglob("*.json")
    path.write_text(damage(path.read_text()))
    assert choose(ScriptedGpu())["first"]["variant"] == "plain"
    assert records_of(make_plan())[0]["choices"]["first"]["variant"] == "plain"


def test_a_cache_that_cannot_be_written_costs_only_time(choose, tmp_path):
    (tmp_path / "choices").write_text("not a folder")
    assert choose(ScriptedGpu(quick=1e-6))["first"]["variant"] == "quick"
    assert not records_of(make_plan())
