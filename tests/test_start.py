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


def test_the_processors_features_are_those_that_numpy_finds(monkeypatch):
    needed = {name for isa in ISAS for name in isa.features}
    expected = {name for name in needed if __cpu_features__.get(name)}
    assert needed == {*features._X86, *features._ARM}
    assert features.processor_features() & needed == expected
    monkeypatch.setattr(features, "this_platform", lambda: "windows-x86_64")
    assert features.processor_features() & needed == expected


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
