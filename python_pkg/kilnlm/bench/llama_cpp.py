"""Times llama.cpp on the CPU through its `llama-batched-bench`, which neither samples nor makes text."""

import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from kilnlm.bench.speed import Work
from kilnlm.errors import KilnError

CACHE_TYPES = {"f16": "f16", "q8": "q8_0"}
# The settings that each cache allows.
FLASH_ATTENTION = {"f16": ("off", "on"), "q8": ("on",)}
# The program prints from a thread that it does not wait for, so on a busy machine its result may be lost.
ATTEMPTS = 5


@dataclass(frozen=True)
class LlamaCpp:
    program: Path
    gguf: Path
    threads: int
    kv_cache: str = "f16"
    """As kilnlm names it."""

    def command(self, context: int) -> list[str]:
        """The start of a command line, for any of its programs."""
        settings = {"-m": self.gguf, "-t": self.threads, "-c": context, "-ngl": 0, "--fit": "off"}
        settings |= dict.fromkeys(("-ctk", "-ctv"), CACHE_TYPES[self.kv_cache])
        return [str(self.program), *(str(word) for pair in settings.items() for word in pair)]

    def timers(self, work: Work, settings: Sequence[str] = ()) -> dict[str, Callable[[], float]]:
        """For those settings of flash attention, or else for all."""
        settings = settings or FLASH_ATTENTION[self.kv_cache]
        return {f"llama.cpp, flash attention {each}": partial(self.speed, work, each) for each in settings}

    def speed(self, work: Work, flash_attention: str) -> float:
        """Tokens a second. The program warms up by itself."""
        # It prints `nan` where it decodes nothing, and needs room for a warm-up of 16 tokens.
        tokens = max(work.tokens, 1)
        line = self.command(work.sequences * max(work.prompt_tokens + tokens, 32))
        line += ["-npp", str(work.prompt_tokens), "-ntg", str(tokens), "-npl", str(work.sequences)]
        line += ["-fa", flash_attention, "--output-format", "jsonl"]
        for _ in range(ATTEMPTS):
            done = subprocess.run(line, capture_output=True, text=True, errors="replace", check=False)
            if match := re.search(rf'"speed_{"tg" if work.tokens else "pp"}": ([\d.]+)', done.stdout):
                return float(match[1])
            if done.returncode:
                break
        raise KilnError(f"{self.program} gave no results for {self.gguf}: {done.stderr.strip()[-500:]}")
