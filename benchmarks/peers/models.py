"""The models, in each side's format. A file is made when it is first asked for, and kept under build/."""

import sys
from contextlib import contextmanager

from llama_build import BUILD, program, run, source

from kilnlm.artifact import Artifact
from kilnlm.user_cache import digest

ROOT = BUILD.parents[1]
HUB_IDS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")}
# Vocabulary, hidden size, feed-forward size, layers, heads, KV heads, head size, and whether embeddings are tied.
# Then the name of the model's own tokenizer in llama.cpp's source.
SHAPES = {
    "1B": ((128256, 2048, 8192, 16, 32, 8, 64, True), "llama-bpe"),
    "phi3": ((32064, 3072, 8192, 32, 32, 32, 96, False), "phi-3"),
    "phi3-8": ((32064, 3072, 8192, 8, 32, 32, 96, False), "phi-3"),
}
TITLES = {"135M": "SmolLM2-135M", "360M": "SmolLM2-360M", "1B": "Llama-3.2-1B shapes", "phi3": "Phi-3-mini shapes"}
TITLES["phi3-8"] = "Phi-3-mini, 8 layers"
TARGETS = {"135M": "cpu,wasm,webgpu", "360M": "cpu,wasm"}
DRAFTS = {"360M": "135M"}
# Room for the longest prompt and a token.
CONTEXT = 4096 + 256


@contextmanager
def _whole(path):
    """An interrupted run leaves nothing under the final name."""
    print(f"Making {path}", file=sys.stderr)
    yield (partial := path.with_suffix(".partial"))
    partial.rename(path)


def gguf(name, kind):
    if (path := BUILD / f"{name}-{kind}.gguf").exists():
        return path
    with _whole(path) as partial:
        if name in SHAPES:
            from random_gguf import write_random_gguf

            shape, tokenizer = SHAPES[name]
            write_random_gguf(partial, shape, source() / "models" / f"ggml-vocab-{tokenizer}.gguf", kind != "f16")
        elif kind == "f16":
            from huggingface_hub import snapshot_download

            folder = snapshot_download(HUB_IDS[name], allow_patterns=["*.safetensors", "*.json", "*.txt"])
            run(sys.executable, source() / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", partial)
        else:
            run(program("llama-quantize"), gguf(name, "f16"), partial, kind)
    return path


def trial_gguf(name):
    """An eighth of the layers, which is enough to tell llama.cpp's better setting."""
    if not (path := BUILD / f"{name}-trial.gguf").exists():
        layers = Artifact.open(artifact(name)).manifest["spec"]["layers"]
        dropped = ",".join(map(str, range(-(-layers // 8), layers)))
        with _whole(path) as partial:
            run(program("llama-quantize"), "--prune-layers", dropped, gguf(name, "q4_0"), partial, "copy")
    return path


def artifact(name, kv_cache="f16"):
    return BUILD / (name if kv_cache == "f16" else f"{name}-kv-{kv_cache}")


def compile_artifact(name, keep, kv_cache="f16"):
    """Again whenever the compiler has changed, unless told to `keep` it. Calibration would change no speed."""
    stamp = (folder := artifact(name, kv_cache)).with_suffix(".compiler")
    state = digest([path.read_bytes() for path in sorted(ROOT.glob("compile/**/*.py"))])
    if not (folder.exists() and stamp.exists() and (keep or stamp.read_text() == state)):
        checkpoint, targets = HUB_IDS.get(name) or gguf(name, "f16"), TARGETS.get(folder.name, "cpu")
        options = "--quant", "q4", "--no-calibrate", "--context", CONTEXT, "--kv-cache", kv_cache, "--target", targets
        run(sys.executable, "-m", "kilnlm", "compile", checkpoint, "-o", folder, *options)
        stamp.write_text(state)
