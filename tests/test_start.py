"""What keeps a start quick and small changes no result."""

import json
import random
import subprocess
import sys
from itertools import product

import pytest
from numpy._core._multiarray_umath import __cpu_features__
from tokenizers import Tokenizer, models

from kilnlm.devices import features
from kilnlm_compile.kernels.cpu.isa import ISAS
from kilnlm_compile.tokenizer_json import tokenizer_json

RUN = """
import sys
from kilnlm.cli import main
assert main(sys.argv[1:]) == 0
print("\\n", *sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="NumPy may be asked for the processor's features")
@pytest.mark.parametrize(("flags", "spared"), [(["--raw"], {"jinja2", "hashlib", "logging", "tempfile"}), ([], set())])
def test_a_run_on_the_cpu_imports_nothing_heavy(tiny_artifact, flags, spared):
    options = ["--device", "cpu", "--threads", "1", "--max-tokens", "3", "--repetition-penalty", "1.1", *flags]
    output = subprocess.check_output([sys.executable, "-c", RUN, "run", tiny_artifact, "-p", "Hi", *options])
    modules = set(output.splitlines()[-1].decode().split())
    assert "kilnlm.steps" in modules
    assert not modules & {"numpy", "asyncio", "wgpu", "llguidance", *spared}


@pytest.mark.parametrize("listed", [True, False])
def test_the_processors_features_are_those_that_numpy_finds(listed, monkeypatch, tmp_path):
    if not listed:
        monkeypatch.setattr(features, "CPU_INFO", tmp_path / "absent")
    needed = {name for isa in ISAS for name in isa.features}
    assert features.processor_features() & needed == {name for name in needed if __cpu_features__.get(name)}


@pytest.mark.parametrize(
    ("platform", "line", "isas"),
    [
        ("linux-x86_64", "flags\t\t: fpu fma f16c avx2 avx512f avx512dq avx512bw avx512vl", ["avx2"]),
        (
            "linux-x86_64",
            "flags\t\t: fma f16c avx2 avx512f avx512dq avx512bw avx512vl avx512_vnni",
            ["avx512vnni", "avx2"],
        ),
        ("linux-arm64", "Features\t: fp asimd evtstrm", ["neon"]),
        ("linux-arm64", "Features\t: fp asimd asimdhp asimddp", ["neondot", "neon"]),
        ("macos-arm64", "", ["neondot", "neon"]),
    ],
)
def test_other_machines_features(platform, line, isas, monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\n{line}\nvmx flags\t: ept\n")
    monkeypatch.setattr(features, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(features, "this_platform", lambda: platform)
    assert [isa.name for isa in ISAS if features.processor_features() >= set(isa.features)] == isas


@pytest.mark.parametrize("options", [{}, {"ignore_merges": True}, {"byte_fallback": True}, {"unk_token": "ab"}])
def test_dropping_idle_merges_changes_no_id(options):
    """Merges come in any order, and `c` is not in the vocabulary."""
    rng, dropped = random.Random(0), 0
    words = [word for length in range(2, 6) for word in product(["a", "b"], repeat=length)]
    for _ in range(40):
        tokens = ["a", "b", "ab", "<0x63>", "a<0x63>", "ba<0x63>", *map("".join, rng.sample(words, 30))]
        vocab = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
        merges = [pair for pair in product(vocab, repeat=2) if "".join(pair) in vocab]
        rng.shuffle(merges)
        whole = Tokenizer(models.BPE(vocab, merges, **options))
        written = tokenizer_json(whole)
        dropped += len(merges) - len(json.loads(written)["model"]["merges"])
        texts = ["".join(rng.choices("aaabbbc", k=rng.randint(1, 14))) for _ in range(50)]
        ours = Tokenizer.from_buffer(written)
        assert [ours.encode(text).ids for text in texts] == [whole.encode(text).ids for text in texts]
    assert dropped > 100
