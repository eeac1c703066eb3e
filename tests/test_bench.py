"""`kilnlm bench` reports what it measured. No test here depends on a speed."""

import json
import sys

import pytest

from kilnlm.cli import main

SMALL = ["--prompt-tokens", "8", "--tokens", "4", "--repeats", "2"]
# Answers as llama-bench does, with speeds that tell its arguments apart.
PEER = """
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
speed = int(options["-p"]) + int(options["-n"]) + 100 * int(options["-t"])
print(json.dumps([{"flash_attn": on, "avg_ts": speed * (1 + on)} for on in (0, 1)]))
"""


def test_the_peer_gets_the_same_work_and_its_better_setting_counts(tiny_artifact, tmp_path, capsys):
    peer = tmp_path / "llama-bench"
    peer.write_text(f"#!{sys.executable}{PEER}")
    peer.chmod(0o755)
    command = ["bench", str(tiny_artifact), *SMALL, "--threads", "3", "--gguf", "m.gguf", "--llama-bench", str(peer)]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    ours = {row["work"]: row["median"] for row in report["tokens_per_second"] if row["engine"] == "kilnlm"}
    assert report["lead"] == {"prefill": ours["prefill"] / 616, "decode": ours["decode"] / 608}
    assert main(command) == 0
    assert capsys.readouterr().out.count("x the best of llama.cpp") == 2


def test_each_product_is_timed_beside_the_stock_schedule(tiny_artifact, capsys):
    assert main(["bench", str(tiny_artifact), *SMALL, "--dlight"]) == 0
    _, *rows = capsys.readouterr().out.splitlines()
    assert len(rows) == 8
    assert all("portable" in row and "dlight f32" in row for row in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--tokens", "0"], "--tokens must be at least 1"),
        (["--depth", "600"], "needs a context of 606"),
        (["--gguf", "m.gguf", "--device", "webgpu"], "compares on the cpu device"),
        (["--gguf", "m.gguf", "--llama-bench", "false"], "gave no results for m.gguf"),
        (["--gguf", "m.gguf", "--llama-bench", "no-such-program"], "no-such-program"),
    ],
)
def test_bad_requests_are_named(tiny_artifact, capsys, options, message):
    assert main(["bench", str(tiny_artifact), *SMALL, *options]) == 1
    assert message in capsys.readouterr().err
