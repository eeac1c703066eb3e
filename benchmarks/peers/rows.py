"""The comparisons. Each takes a `Bench`, and yields rows of the table."""

import sys
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import partial
from pathlib import Path

import models
from javascript import javascript_timers
from llama_build import program
from processes import first_token, http_speed, kilnlm_command, server

import kilnlm
from browser import browser_timers
from kilnlm.bench.llama_cpp import FLASH_ATTENTION, LlamaCpp
from kilnlm.bench.speed import Work, decode_timer, greedy, timer
from kilnlm.bench.traffic import bytes_per_token
from kilnlm.bench.turns import spread, take_turns

PASSAGE = (Path(__file__).parents[1] / "texts" / "passage.txt").read_text().strip()
STORY = "Write a long story about a lighthouse keeper who finds a letter."
# The share of a reply that must match the passage. Small models add a comma here and there.
FAITHFUL = 0.8
DEEP = Work(2048, 64)
SPEED = "tok/s"
TRIAL_SECONDS = 5
# llama.cpp rearranges Q4_0 weights as it loads them. Without that it is slower, but may start sooner or take less room.
LOADING = {"llama.cpp": [], "llama.cpp, no repacking": ["--no-repack"]}


@dataclass
class Bench:
    name: str
    threads: int
    rounds: int
    seconds: float
    shrink: int
    """What every length is divided by."""
    bandwidth: float
    flash_attention: dict[str, str]
    """llama.cpp's better setting for each model and kind of work, as far as it is known."""

    def load(self, speculate=False, draft=None):
        return kilnlm.load(models.artifact(self.name), "cpu", self.threads, speculate=speculate, draft=draft)

    def turns(self, rivals):
        return take_turns(rivals, self.rounds, self.seconds)

    def llama(self, name="llama-batched-bench"):
        return LlamaCpp(program(name), models.gguf(self.name, "q4_0"), self.threads)

    def sized(self, work):
        return Work(-(-work.prompt_tokens // self.shrink), -(-work.tokens // self.shrink), work.sequences)

    def llama_timer(self, work):
        """Both of its settings where rounds are short, and otherwise the winner of a trial."""
        if self.name in models.HUB_IDS and work.prompt_tokens < 512:
            return self.llama().timers(work)
        if (kind := f"{self.name}, {work}") not in self.flash_attention:
            short = replace(self.llama(), gguf=models.trial_gguf(self.name))
            rivals = {each: partial(short.speed, work, each) for each in FLASH_ATTENTION["f16"]}
            speeds = take_turns(rivals, self.rounds, TRIAL_SECONDS)
            self.flash_attention[kind] = max(speeds, key=lambda each: max(speeds[each]))
        return self.llama().timers(work, [self.flash_attention[kind]])

    def share(self, model, work):
        """Of the memory's bandwidth, for each token a second."""
        lengths = [work.prompt_tokens + work.tokens // 2] * work.sequences
        return bytes_per_token(model.artifact.plan("cpu"), lengths) / self.bandwidth if work.tokens else None


def row(work, samples, unit=SPEED, share=None):
    """The first of the samples are ours, and the best of the rest are the peer's."""
    (_, ours), *peers = ((name, spread(values)) for name, values in samples.items())
    peer, theirs = (max if unit == SPEED else min)(peers, key=lambda each: each[1]["median"])
    ratio = (ours["median"] / theirs["median"]) ** (1 if unit == SPEED else -1)
    found = {"work": work, "unit": unit, "ours": ours, "peer": peer, "theirs": theirs, "ratio": ratio}
    return found | {"share": share and share * ours["median"], "samples": samples}


def part(samples, key):
    return {name: [each[key] for each in rounds] for name, rounds in samples.items()}


def api(work, bench):
    work = bench.sized(work)
    with bench.load() as model:
        samples = bench.turns({"kilnlm": timer(model, work), **bench.llama_timer(work)})
        yield row(str(work), samples, share=bench.share(model, work))


def small_cache(bench):
    work = bench.sized(DEEP)
    with kilnlm.load(models.artifact(bench.name, "q8"), "cpu", bench.threads, speculate=False) as model:
        samples = bench.turns({"kilnlm": timer(model, work), **replace(bench.llama(), kv_cache="q8").timers(work)})
        yield row(f"{work}, 8-bit cache", samples, share=bench.share(model, work))


def batch(bench):
    work = bench.sized(Work(16, 64, 8))
    with bench.load() as model, server(model.artifact.folder, bench.threads) as port:
        request = partial(http_speed, port, work.prompts(model.engine.vocab_size))
        request(2)
        ours = {"kilnlm": timer(model, work), "HTTP": partial(request, work.tokens)}
        samples, share = bench.turns(ours | bench.llama_timer(work)), bench.share(model, work)
    for name, suffix in ("kilnlm", ""), ("HTTP", ", over HTTP"):
        pair = {key: values for key, values in samples.items() if key == name or key not in ours}
        yield row(f"decode {work.tokens}, {work.sequences} sequences{suffix}", pair, share=share)


def quotation(bench):
    """Against llama.cpp's plain decoding at the same depth."""
    tokens = 128 // bench.shrink
    with bench.load(speculate=True) as model:
        ask = [{"role": "user", "content": f"Copy this text word for word.\n\n{PASSAGE}"}]
        # A small model needs its reply started for it.
        passage = model.tokenizer.encode(PASSAGE)
        prompt = model.template.encode(ask) + passage[:8]
        [reply] = model.batch([model.generate(prompt, **greedy(tokens))])
        if SequenceMatcher(None, list(reply.token_ids), passage[8:][:tokens], autojunk=False).ratio() < FAITHFUL:
            print(f"{bench.name} did not quote the passage, so that row is left out: {reply.text!r}", file=sys.stderr)
            return
        ours = {"kilnlm": decode_timer(model, [prompt], greedy(tokens))}
        plain = bench.llama_timer(Work(len(prompt), tokens))
        samples = bench.turns(ours | {f"{name}, no speculation": run for name, run in plain.items()})
    yield row(f"speculate {tokens} of a quotation", samples)


def story(bench, drafted=False):
    """Against our own plain decoding, which writes the same text."""
    tokens, draft = 128 // bench.shrink, models.DRAFTS[bench.name] if drafted else None
    # Greedy text soon repeats itself, which is no test of missed guesses.
    options = greedy(tokens) | {"temperature": 0.8, "seed": 0}
    with bench.load(True, draft and models.artifact(draft)) as guessing, bench.load() as plain:
        prompt = plain.template.encode([{"role": "user", "content": STORY}])
        rivals = {"kilnlm": guessing, "kilnlm, no speculation": plain}
        samples = bench.turns({name: decode_timer(model, [prompt], options) for name, model in rivals.items()})
    yield row(f"speculate {tokens} of other text" + f", {draft} drafting" * drafted, samples)


def start(bench):
    """Both commands continue a short prompt, from files that are in the page cache."""
    prompt = ["-p", "The capital of France is", "--ignore-eos"]
    ours = kilnlm_command("run", models.artifact(bench.name), bench.threads)
    commands = {"kilnlm": [*ours, *prompt, "--raw", "--temperature", "0", "--max-tokens", "8"]}
    # It would clear a whole context's cache, and decode once to warm up. It is spared both.
    theirs = [*bench.llama("llama-completion").command(256), *prompt, "--temp", "0", "-n", "8", "--no-warmup"]
    commands |= {name: [*theirs, "-no-cnv", "--no-display-prompt", *flags] for name, flags in LOADING.items()}
    rivals = {name: partial(first_token, command) for name, command in commands.items()}
    take_turns(rivals, 1)
    samples = bench.turns(rivals)
    yield row("command's start to first token", part(samples, 0), "s")
    yield row("command's peak memory", part(samples, 1), "MB")


def browser(bench):
    work, ggufs = bench.sized(Work(128, 64)), browser_ggufs(bench.name)
    # A page that is not isolated has one thread.
    for threads in sorted({1, bench.threads}):
        with browser_timers(models.artifact(bench.name), ggufs, threads, work.prompt_tokens, work.tokens) as timers:
            samples = bench.turns(timers)
        where = f"in Chromium on {threads} thread{'s' * (threads > 1)}"
        yield row(f"{where}, prefill {work.prompt_tokens}", part(samples, "prefill"))
        yield row(f"{where}, decode {work.tokens}", part(samples, "decode"))


def javascript(bench):
    with javascript_timers(models.artifact(bench.name), 256 // bench.shrink) as timers:
        yield row("JavaScript for a token on WebGPU", bench.turns(timers), "ms")


def browser_ggufs(name):
    return {kind.upper(): models.gguf(name, kind) for kind in ("q4_0", "q8_0")}


ROWS = {
    "prefill": partial(api, Work(512)),
    "long": partial(api, Work(4096)),
    "decode": partial(api, Work(1, 128)),
    "deep": partial(api, DEEP),
    "deep-q8": small_cache,
    "batch": batch,
    "quotation": quotation,
    "story": story,
    "draft": partial(story, drafted=True),
    "start": start,
    "browser": browser,
    "javascript": javascript,
}
WITHOUT_PEER = {"story", "draft", "javascript"}
# Random weights cannot quote, and a page would take too long over their sizes.
MODELS_OF = dict.fromkeys(("deep-q8", "quotation", "story", "browser"), models.HUB_IDS)
MODELS_OF |= {"draft": models.DRAFTS, "javascript": ["135M"]}
# On two cores, llama.cpp would take half an hour over these prompts with all of Phi-3's layers.
LONG_ROWS = "long", "deep"


def is_timed(name, comparison):
    unwanted = "phi3" if comparison in LONG_ROWS else "phi3-8"
    return name != unwanted and name in MODELS_OF.get(comparison, models.TITLES)
