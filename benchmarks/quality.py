"""Size against KL divergence, for our formats and llama.cpp's. It measures into a folder, and plots what is there.

    quality.py measure FOLDER --model HUB_ID --gguf F16.gguf --llama-bin DIR [--only FORMAT...]
    quality.py plot FOLDER docs/quality.svg

Artifacts and figures that are already in the folder are kept, so an interrupted run carries on. After a change to the
quantizer, delete ours.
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
PEERS = {
    "Q4_0": ("Q4_0", False, []),
    "Q4_0, imatrix": ("Q4_0", True, []),
    "Q3_K_S, imatrix, 4-bit embedding": ("Q3_K_S", True, ["--token-embedding-type", "q4_0"]),
    "Q4_K_M, imatrix": ("Q4_K_M", True, []),
}
OURS = {"q4": ["q4"], "q3": ["q3"], "q4, uncalibrated": ["q4", "--no-calibrate"]}


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if result.returncode:
        sys.exit(f"{shlex.join(result.args)} failed:\n{result.stderr[-2000:]}")
    return result.stdout


def measure_peer(options, folder, name, texts):
    kind, weighted, flags = PEERS[name]
    importance, file = folder / "imatrix.gguf", folder / f"{name}.gguf"
    if weighted and not importance.exists():
        (folder / "importance.txt").write_text(IMPORTANCE_TEXT)
        run(options.llama_bin / "llama-imatrix", "-m", options.gguf, "-f", folder / "importance.txt", "-o", importance)
    run(options.llama_bin / "llama-quantize", *["--imatrix", importance] * weighted, *flags, options.gguf, file, kind)
    divergences = {}
    for text in texts:
        base = folder / f"{text}.logits"
        perplexity = [options.llama_bin / "llama-perplexity", "--chunks", CHUNKS, "--kl-divergence-base", base]
        if not base.exists():
            run(*perplexity, "-m", options.gguf, "-f", folder / f"{text}.txt")
        report = run(*perplexity, "-m", file, "--kl-divergence")
        divergences[text] = float(re.search(r"Mean +KLD: +([\d.]+)", report)[1])
    return {"engine": "llama.cpp", "bytes": file.stat().st_size, "kl": divergences}


def measure_ours(options, folder, name, texts):
    kilnlm, artifact = [sys.executable, "-m", "kilnlm"], folder / name
    if not artifact.exists():
        run(*kilnlm, "compile", options.model, "-o", artifact, "--target", "cpu", "--quant", *OURS[name])
    evaluate = [*kilnlm, "eval", artifact, "--reference", options.model, "--chunks", CHUNKS, "--json", "--text"]
    divergences = {text: json.loads(run(*evaluate, folder / f"{text}.txt"))["mean_kl"] for text in texts}
    # A GGUF file holds its tokenizer too.
    files = [*artifact.glob("weights/*"), artifact / "tokenizer.json"]
    return {"engine": "kilnlm", "bytes": sum(file.stat().st_size for file in files), "kl": divergences}


def update_text(folder, name):
    """Whatever was measured on another version of the text is forgotten."""
    file = folder / f"{name}.txt"
    if file.exists() and file.read_text() == TEXTS[name]:
        return
    (folder / f"{name}.logits").unlink(missing_ok=True)
    for path in folder.glob("*.json"):
        result = json.loads(path.read_text())
        result["kl"].pop(name, None)
        path.write_text(json.dumps(result))
    file.write_text(TEXTS[name])


def measure(options):
    folder = options.folder / Path(options.model).name
    folder.mkdir(parents=True, exist_ok=True)
    for text in TEXTS:
        update_text(folder, text)
    for name in options.only or OURS | PEERS:
        path = folder / f"{name}.json"
        known = json.loads(path.read_text())["kl"] if path.exists() else {}
        if missing := [text for text in TEXTS if text not in known]:
            result = (measure_ours if name in OURS else measure_peer)(options, folder, name, missing)
            path.write_text(json.dumps(result | {"kl": known | result["kl"]}))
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
    measuring.add_argument("--only", nargs="+", choices=OURS | PEERS, metavar="FORMAT", help="; ".join(OURS | PEERS))
    plotting.add_argument("output", type=Path)
    options = parser.parse_args()
    options.action(options)
