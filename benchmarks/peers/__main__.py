"""Times kilnlm and its peers in turns, keeps the results under build/bench, and writes docs/performance.md.

A run replaces only the rows that it measured. It needs Linux, CMake, Ninja and a C++ compiler.
"""

import argparse
import json
import platform
import re
import shutil
from pathlib import Path

import models
import rows
from bandwidth import read_bandwidth
from llama_build import BUILD, program
from page import HEADER, table_line, write_page

from browser import wllama
from kilnlm.devices.cpu import default_threads
from kilnlm.user_cache import digest
from kilnlm_compile.targets.cpu import instruction_set_here


def machine(threads):
    name = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    isa = instruction_set_here()[0].name
    return f"{threads} thread{'s' * (threads > 1)} of an {name[1] if name else platform.machine()} (`{isa}`)"


def prepare(name, comparison):
    """So that nothing is built between two timings."""
    if comparison == "browser":
        rows.browser_ggufs(name), wllama()
    elif comparison != "speculation":
        models.gguf(name, "q4_0"), program("llama-completion" if comparison == "start" else "llama-batched-bench")


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=models.TITLES, default=list(models.TITLES))
    parser.add_argument("--rows", nargs="+", choices=rows.ROWS, default=list(rows.ROWS))
    parser.add_argument("--rounds", type=int, default=5, help="the most for one row (default: 5)")
    parser.add_argument("--seconds", type=float, default=120, help="fewer rounds past this time a row (default: 120)")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--prepare", action="store_true", help="fetch, build and compile, and time nothing")
    parser.add_argument("--keep", action="store_true", help="keep artifacts that an earlier compiler made")
    parser.add_argument("--trial", action="store_true", help="a sixteenth of each length, written to build/bench/trial")
    options = parser.parse_args()
    if min(options.rounds, options.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    jobs = [(name, each) for name in options.models for each in options.rows]
    options.jobs = [(name, each) for name, each in jobs if name in models.HUB_IDS or each not in rows.REAL_MODELS_ONLY]
    if not options.jobs:
        parser.error(f"{' and '.join(options.rows)} cannot be timed with random weights")
    return options


def main():
    options, page = parse(), models.ROOT / "docs" / "performance.md"
    (folder := BUILD / "trial" if options.trial else BUILD).mkdir(parents=True, exist_ok=True)
    for name, comparison in options.jobs:
        models.compile_artifact(name, options.keep)
        prepare(name, comparison)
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
    main()
