"""Times kilnlm and its peers in turns, keeps the results under build/bench, and writes docs/performance.md.

A run replaces only the rows that it measured. It needs Linux, CMake, Ninja, a C++ compiler and Chromium.
"""

import argparse
import json
import os
import platform
import re
import shutil
import sys
from pathlib import Path

import models
import rows
from bandwidth import read_bandwidth
from llama_build import BUILD, program
from page import HEADER, table_line, write_page

from browser import wllama
from kilnlm.devices.cpu import default_threads
from kilnlm.errors import KilnError
from kilnlm.user_cache import digest
from kilnlm_compile.targets.cpu import instruction_set_here


def machine(threads):
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    isa = instruction_set_here()[0].name
    return f"{threads} thread{'s' * (threads > 1)} of an {name[1] if name else platform.machine()} (`{isa}`)"


def prepare(name, comparison, keep):
    """So that nothing is built between two timings."""
    models.compile_artifact(name, keep)
    if comparison == "browser":
        rows.browser_ggufs(name), wllama()
    elif comparison == "draft":
        models.compile_artifact(models.DRAFTS[name], keep)
    elif comparison == "deep-q8":
        models.compile_artifact(name, keep, "q8"), models.gguf(name, "q4_0"), program("llama-batched-bench")
    elif comparison == "start":
        models.gguf(name, "q4_0"), program("llama-completion")
    elif comparison not in rows.WITHOUT_PEER:
        models.trial_gguf(name), program("llama-batched-bench")


def check_tools(comparisons):
    tools = ["cmake", "ninja", os.environ.get("CXX") or "c++"] if comparisons - rows.WITHOUT_PEER else []
    tools += [os.environ.get("KILNLM_CHROMIUM") or "chromium"] if comparisons & {"browser", "javascript"} else []
    tools += ["npm"] if "browser" in comparisons else []
    if missing := [name for name in tools if not shutil.which(name.split()[0])]:
        sys.exit(f"Install {', '.join(missing)} first. CXX names another compiler, and KILNLM_CHROMIUM a browser.")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=models.TITLES, default=list(models.TITLES))
    parser.add_argument("--rows", nargs="+", choices=rows.ROWS, default=list(rows.ROWS))
    parser.add_argument("--rounds", type=int, default=5, help="the most for one row (default: 5)")
    parser.add_argument("--seconds", type=float, default=60, help="fewer rounds past this time a row (default: 60)")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--prepare", action="store_true", help="fetch, build and compile, and time nothing")
    parser.add_argument("--keep", action="store_true", help="keep artifacts that an earlier compiler made")
    parser.add_argument("--trial", action="store_true", help="a sixteenth of each length, written to build/bench/trial")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    options.jobs = [(name, each) for name in options.models for each in options.rows if rows.is_timed(name, each)]
    if not options.jobs:
        parser.error("none of those rows is timed on those models")
    return options


def main():
    options, page = parse(), models.ROOT / "docs" / "performance.md"
    (folder := BUILD / "trial" if options.trial else BUILD).mkdir(parents=True, exist_ok=True)
    check_tools({comparison for _, comparison in options.jobs})
    for name, comparison in options.jobs:
        prepare(name, comparison, options.keep)
    if options.prepare:
        return
    page = Path(shutil.copy(page, folder)) if options.trial else page
    here = machine(options.threads)
    file = folder / f"results-{digest(here, platform.node())}.json"
    results = json.loads(file.read_text()) if file.exists() else {"machine": here, "flash_attention": {}, "models": {}}
    bandwidth = read_bandwidth(options.threads)
    print(f"{here}: {bandwidth / 1e9:.1f} GB/s. Results go to {file}\n\n{HEADER}", flush=True)
    settings = options.threads, options.rounds, options.seconds, 16 if options.trial else 1, bandwidth
    for name, comparison in options.jobs:
        found = list(rows.ROWS[comparison](rows.Bench(name, *settings, results["flash_attention"])))
        print(*(table_line(name, row) for row in found), sep="\n", flush=True)
        results["models"].setdefault(name, {})[comparison] = {"bandwidth": bandwidth, "rows": found}
        file.write_text(json.dumps(results, indent=1))
        write_page(page, results, rows.ROWS)


if __name__ == "__main__":
    try:
        main()
    except KilnError as error:
        sys.exit(str(error))
