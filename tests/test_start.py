"""What keeps a start quick and small changes no result."""

import json
import mmap
import platform
import random
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from numpy._core._multiarray_umath import __cpu_features__
from tokenizers import Tokenizer, models

import kilnlm
from kilnlm.artifact import Artifact
from kilnlm.devices import cpu, features
from kilnlm.memory import map_in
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


def test_a_load_maps_in_all_weights_but_an_untied_embedding(tiny_artifact, monkeypatch):
    plan, sizes = Artifact.open(tiny_artifact).plan("cpu"), []
    monkeypatch.setattr(cpu, "map_in", lambda data: sizes.append(data.nbytes))
    kilnlm.load(tiny_artifact, "cpu", threads=1).close()
    weights = {name: buffer["bytes"] for name, buffer in plan["buffers"].items() if buffer["tensors"]}
    looked_up = [size for name, size in weights.items() if name.startswith("embedding")]
    assert looked_up and sum(sizes) == sum(weights.values()) - sum(looked_up)


@pytest.mark.skipif(platform.system() != "Linux", reason="only Linux has the call")
def test_mapping_in_makes_pages_resident(tmp_path):
    def resident():
        return int(re.search(rf"(?s){tmp_path}/shard.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())[1]) * 1024

    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 14):
        pytest.skip("needs Linux 5.14")
    (tmp_path / "shard").write_bytes(bytes(2**20))
    with (tmp_path / "shard").open("rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    assert resident() == 0
    map_in(data[64:])
    assert resident() == 2**20


def test_the_processors_features_are_those_that_numpy_finds(monkeypatch):
    needed = {name for isa in ISAS for name in isa.features}
    expected = {name for name in needed if __cpu_features__.get(name)}
    assert needed | {"SSE4A"} == {*features._X86, *features._ARM}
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
