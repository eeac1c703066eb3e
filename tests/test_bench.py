"""`kilnlm bench` reports what it measured. No test here depends on a speed."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kilnlm.artifact import Artifact
from kilnlm.bench import turns
from kilnlm.bench.traffic import bytes_per_token
from kilnlm.cli import main
from kilnlm.speculation import Speculator

SMALL = ["--prompt-tokens", "8", "--tokens", "4", "--repeats", "2", "--threads", "1"]
# Answers as llama-batched-bench does, with speeds that tell its arguments apart.
PEER = """
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
prompt, tokens, sequences, threads = (int(options[name]) for name in ("-npp", "-ntg", "-npl", "-t"))
speed = (prompt + 10 * tokens + 100 * sequences + 1000 * threads) * (2 if options["-fa"] == "on" else 1)
print(json.dumps({"speed_pp": speed, "speed_tg": speed + 0.5}))
"""


@pytest.fixture(autouse=True)
def no_rest(monkeypatch):
    monkeypatch.setattr(turns, "REST_SECONDS", 0)


def report(capsys, artifact, *options):
    assert main(["bench", str(artifact), *SMALL, *options, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_peer_gets_the_same_work_and_its_better_setting_counts(tiny_artifact, tmp_path, capsys):
    peer = tmp_path / "llama-batched-bench"
    peer.write_text(f"#!{sys.executable}{PEER}")
    peer.chmod(0o755)
    options = ["--depth", "5", "--sequences", "3", "--gguf", "m.gguf", "--llama-batched-bench", str(peer)]
    found = report(capsys, tiny_artifact, *options)
    theirs = {"prefill 8": 2236, "decode 4 at depth 5, 3 sequences": 2690.5}
    speeds = found["tokens_per_second"]
    assert found["lead"] == {work: speeds[work]["kilnlm"]["median"] / speed for work, speed in theirs.items()}
    assert main(["bench", str(tiny_artifact), *SMALL, *options]) == 0
    assert capsys.readouterr().out.count("x the best of llama.cpp") == 2


def test_rivals_alternate_and_long_rounds_are_fewer(monkeypatch):
    order = []
    monkeypatch.setattr(turns.time, "perf_counter", lambda: len(order))
    rivals = {name: lambda name=name: order.append(name) or len(order) for name in "ab"}
    assert turns.take_turns(rivals, 9, seconds=7) == {"a": [1, 4, 5], "b": [2, 3, 6]}
    assert turns.take_turns(rivals, 9, seconds=0) == {"a": [7], "b": [8]}
    assert turns.spread([4, 9, 1]) == {"median": 4, "lowest": 1, "highest": 9, "rounds": 3}


@pytest.mark.parametrize(("options", "guesses"), [([], False), (["--speculate"], True)])
def test_it_speculates_only_when_asked(tiny_artifact, capsys, monkeypatch, options, guesses):
    asked = []
    monkeypatch.setattr(Speculator, "propose", lambda *_: asked.append(True) or [])
    report(capsys, tiny_artifact, "--device", "cpu", *options)
    assert bool(asked) == guesses


@pytest.mark.parametrize("device", ["cpu", pytest.param("webgpu", marks=pytest.mark.thorough)])
def test_a_profile_accounts_for_every_launch_and_byte(tiny_artifact, capsys, device):
    options = ["--profile", "--device", device, "--portable", "--depth", "40", "--sequences", "3"]
    kernels = report(capsys, tiny_artifact, *options)["kernels"]
    spec = Artifact.open(tiny_artifact).manifest["spec"]
    token_bytes = 4 * spec["layers"] * spec["kv_heads"] * spec["head_dim"]
    assert list(kernels) == ["prefill 8", "decode 1 at depth 40, 3 sequences"]
    for (*parts, whole), cached in zip(kernels.values(), (8, 3 * 41), strict=True):
        for key in "launches", "bytes":
            assert sum(part[key] for part in parts) == whole[key]
        attention = [part for part in parts if "attention" in part["kernel"].split()[0]]
        assert sum(part["bytes"] for part in attention) == cached * token_bytes
        assert [part["launches"] for part in parts if part["kernel"].endswith(" qkv")][-1] == spec["layers"]


def test_a_profile_has_a_line_for_each_kernel(tiny_artifact, capsys):
    kernels = report(capsys, tiny_artifact, "--profile", "--device", "cpu")["kernels"]
    assert main(["bench", str(tiny_artifact), *SMALL, "--profile", "--device", "cpu"]) == 0
    names = [line[:42].strip() for line in capsys.readouterr().out.splitlines()[1:]]
    assert names == [name for work, times in kernels.items() for name in (work, *(each["kernel"] for each in times))]


def test_sequences_share_the_weights_but_not_the_cache(tiny_artifact):
    artifact = Artifact.open(tiny_artifact)
    plan, spec = artifact.plan("cpu"), artifact.manifest["spec"]
    weights = bytes_per_token(plan, [0])
    assert 0.5 < weights / sum(buffer["bytes"] for buffer in plan["buffers"].values() if buffer["tensors"]) <= 1
    assert (
        bytes_per_token(plan, [10, 30]) == weights / 2 + 20 * 4 * spec["layers"] * spec["kv_heads"] * spec["head_dim"]
    )


def test_the_page_shows_what_was_measured_and_keeps_its_prose(tmp_path):
    root, page = Path(__file__).parents[1], tmp_path / "performance.md"
    page.write_text(original := (root / "docs" / page.name).read_text())
    script = """if True:
        import pathlib, sys, page, rows
        speed = rows.row("decode 8", {"kilnlm": [5, 6, 9], "slow": [1, 1, 1], "fast": [2, 2, 4]}, share=0.1)
        start = rows.row("start", {"kilnlm": [2], "slow": [3], "fast": [1]}, "s")
        runs = {name: {"bandwidth": 2e10, "rows": [row]} for name, row in [("start", start), ("decode", speed)]}
        for _ in range(2):
            page.write_page(pathlib.Path(sys.argv[1]), {"machine": "a toaster", "models": {"1B": runs}}, rows.ROWS)
    """
    subprocess.run([sys.executable, "-c", script, page], cwd=root / "benchmarks" / "peers", check=True)
    before, table, after = page.read_text().split("<!-- make bench")
    assert original.startswith(before) and original.endswith(after)
    assert "On a toaster, which read memory at 20 GB/s." in table
    assert [line.split(" | ")[1:] for line in table.splitlines() if line.startswith("| Llama")] == [
        ["decode 8", "6.00 tok/s (5.00 to 9.00)", "fast", "2.00 tok/s (2.00 to 4.00)", "**3.00**", "60%", "3 |"],
        ["start", "2.00 s", "fast", "1.00 s", "**0.50**", "", "1 |"],
    ]
    assert len(ElementTree.parse(page.with_suffix(".svg")).findall("{*}circle")) == 3


def test_llama_cpp_gets_its_better_setting_on_each_model():
    script = """if True:
        import models, rows
        rows.program, models.gguf, models.trial_gguf, known = str, lambda name, kind: name, str, {}
        rows.LlamaCpp.speed = lambda self, work, setting: (self.gguf == "1B") == (setting == "on")
        for name in "1B", "phi3":
            print(*rows.Bench(name, 1, 1, 1, 1, 1, known).llama_timer(rows.DEEP))
    """
    peers = Path(__file__).parents[1] / "benchmarks" / "peers"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=peers, text=True)
    assert printed.splitlines() == ["llama.cpp, flash attention on", "llama.cpp, flash attention off"]


def test_each_product_is_timed_beside_the_stock_schedule(tiny_artifact, capsys):
    assert main(["bench", str(tiny_artifact), *SMALL, "--dlight"]) == 0
    _, *rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 8
    assert all("portable" in row and "dlight f32" in row for row in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tokens", "0"], "--tokens must be at least 1"),
        (["--depth", "600"], "needs a context of 605"),
        (["--sequences", "33"], "--sequences must be at most 32"),
        (["--profile", "--speculate"], "does not go with"),
        (["--gguf", "m.gguf", "--device", "webgpu"], "compares on the cpu device"),
        (["--gguf", "m.gguf", "--llama-batched-bench", "false"], "gave no results for m.gguf"),
        (["--gguf", "m.gguf", "--llama-batched-bench", "no-such-program"], "no-such-program"),
    ],
)
def test_bad_requests_are_named(tiny_artifact, capsys, options, message):
    assert main(["bench", str(tiny_artifact), *SMALL, *options]) == 1
    assert message in capsys.readouterr().err
