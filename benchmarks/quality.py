"""Size against KL divergence, for our formats and llama.cpp's. It measures into a folder, and plots what is there.

    quality.py measure FOLDER --model HUB_ID --gguf F16.gguf --llama-bin DIR [--all]
    quality.py plot FOLDER docs/quality.svg

Files that are already in the folder are kept, so an interrupted run carries on.
"""

import argparse
import json
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

CHUNKS = "4"
# Calibration sees none of these. The chat was written by a language model, as a transcript with no special tokens,
# because llama-perplexity would read those as characters.
TEXTS = {
    "prose": topics["execmodel"] + topics["objects"] + topics["exceptions"],
    "code": Path(shlex.__file__).read_text()[600:],
    "chat": (Path(__file__).parent / "texts" / "chat.txt").read_text(),
}
# The importance matrix gets other text from the sources of the prose and the code, which favours it on those two.
IMPORTANCE_TEXT = topics["import"] + topics["types"][:8000] + Path(statistics.__file__).read_text()[5000:13000]
SMALL_EMBEDDING = ["--token-embedding-type", "q4_0"]
PEERS = {"Q4_0": ("Q4_0", False, []), "Q4_0, imatrix": ("Q4_0", True, [])}
MORE_PEERS = {
    "Q3_K_S, imatrix, 4-bit embedding": ("Q3_K_S", True, SMALL_EMBEDDING),
    "Q4_K_M, imatrix": ("Q4_K_M", True, []),
}
OURS = {"q4": []}
MORE_OURS = {"q3": [], "q4, uncalibrated": ["--no-calibrate"]}


def run(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True).stdout


def measure_peer(options, folder, name, kind, weighted, flags):
    importance, file = folder / "imatrix.gguf", folder / f"{name}.gguf"
    if weighted and not importance.exists():
        (folder / "importance.txt").write_text(IMPORTANCE_TEXT)
        run(options.llama_bin / "llama-imatrix", "-m", options.gguf, "-f", folder / "importance.txt", "-o", importance)
    run(options.llama_bin / "llama-quantize", *["--imatrix", importance] * weighted, *flags, options.gguf, file, kind)
    divergences = {}
    for text in TEXTS:
        base = folder / f"{text}.logits"
        perplexity = [options.llama_bin / "llama-perplexity", "--chunks", CHUNKS, "--kl-divergence-base", base]
        if not base.exists():
            run(*perplexity, "-m", options.gguf, "-f", folder / f"{text}.txt")
        report = run(*perplexity, "-m", file, "--kl-divergence")
        divergences[text] = float(re.search(r"Mean +KLD: +([\d.]+)", report)[1])
    return {"engine": "llama.cpp", "bytes": file.stat().st_size, "kl": divergences}


def measure_ours(options, folder, name, flags):
    kilnlm, artifact = [sys.executable, "-m", "kilnlm"], folder / name
    if not artifact.exists():
        run(*kilnlm, "compile", options.model, "-o", artifact, "--target", "cpu", "--quant", name[:2], *flags)
    evaluate = [*kilnlm, "eval", artifact, "--reference", options.model, "--chunks", CHUNKS, "--json", "--text"]
    divergences = {text: json.loads(run(*evaluate, folder / f"{text}.txt"))["mean_kl"] for text in TEXTS}
    # A GGUF file holds its tokenizer too.
    files = [*artifact.glob("weights/*"), artifact / "tokenizer.json"]
    return {"engine": "kilnlm", "bytes": sum(file.stat().st_size for file in files), "kl": divergences}


def measure(options):
    folder = options.folder / options.model.split("/")[-1]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in TEXTS.items():
        (folder / f"{name}.txt").write_text(text)
    ours, peers = (OURS | MORE_OURS, PEERS | MORE_PEERS) if options.all else (OURS, PEERS)
    for name, how in (ours | peers).items():
        path = folder / f"{name}.json"
        if not path.exists():
            result = (
                measure_ours(options, folder, name, how) if name in ours else measure_peer(options, folder, name, *how)
            )
            path.write_text(json.dumps(result))
        print(name, path.read_text(), flush=True)


def plot(options):
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "kilnlm"})
    models = sorted(options.folder.iterdir())
    figure, panels = plt.subplots(1, len(models), figsize=(5 * len(models), 3.8), squeeze=False, layout="constrained")
    for model, panel in zip(models, panels[0], strict=True):
        results = {path.stem: json.loads(path.read_text()) for path in sorted(model.glob("*.json"))}
        for engine, colour in ("kilnlm", "#b8421b"), ("llama.cpp", "#55636e"):
            points = {
                n: (r["bytes"] / 1e6, statistics.mean(r["kl"].values()))
                for n, r in results.items()
                if r["engine"] == engine
            }
            panel.scatter(*zip(*points.values(), strict=True), color=colour, label=engine)
            for name, point in points.items():
                panel.annotate(name, point, (5, 3), textcoords="offset points", fontsize=7, color=colour)
        panel.set(title=model.name, xlabel="MB", ylabel="mean KL divergence (lower is better)")
        panel.margins(0.35, 0.15)
        panel.set_ylim(bottom=0)
    panels[0][0].legend()
    figure.savefig(options.output, metadata={"Date": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers(required=True)
    measuring, plotting = commands.add_parser("measure"), commands.add_parser("plot")
    for command, action in (measuring, measure), (plotting, plot):
        command.add_argument("folder", type=Path)
        command.set_defaults(action=action)
    measuring.add_argument("--model", required=True)
    measuring.add_argument("--gguf", type=Path, required=True)
    measuring.add_argument("--llama-bin", type=Path, required=True)
    measuring.add_argument("--all", action="store_true", help="more formats than the 4-bit ones")
    plotting.add_argument("output", type=Path)
    options = parser.parse_args()
    options.action(options)
