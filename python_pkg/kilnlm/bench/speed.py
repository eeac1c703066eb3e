"""Times a loaded model through the Python API. Sampling and text are counted."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from kilnlm.model import Model


@dataclass(frozen=True)
class Work:
    """Decoding `tokens` for each sequence, after a prompt. With none to decode, it is the prefill that is timed."""

    prompt_tokens: int
    tokens: int = 0
    sequences: int = 1

    def __str__(self) -> str:
        if not self.tokens:
            return f"prefill {self.prompt_tokens:,}"
        depth = f" at depth {self.prompt_tokens:,}" * (self.prompt_tokens > 1)
        return f"decode {self.tokens:,}{depth}" + f", {self.sequences} sequences" * (self.sequences > 1)

    def prompts(self, vocab_size: int) -> list[list[int]]:
        rows = np.random.default_rng(0).integers(vocab_size, size=(self.sequences, self.prompt_tokens))
        return [row.tolist() for row in rows]


def greedy(tokens: int) -> dict[str, Any]:
    return {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def timer(model: "Model", work: Work) -> Callable[[], float]:
    """Warms the model up, and returns the call that gives one round's tokens a second."""
    prompts = work.prompts(model.engine.vocab_size)
    if work.tokens:
        return decode_timer(model, prompts, greedy(work.tokens))
    # This pages the weights in, and lets a driver finish its compiling. Few tokens serve a CPU, whose rounds are long.
    _prefill(model, prompts[0][: None if model.device.asynchronous else 32])
    return partial(_prefill, model, prompts[0])


def decode_timer(model: "Model", prompts: Sequence[list[int]], options: dict[str, Any]) -> Callable[[], float]:
    def tokens_per_second() -> float:
        # Untimed, and one step where the prompts are still in the cache.
        model.batch(model.generate(prompt, **greedy(1)) for prompt in prompts)
        start = time.perf_counter()
        replies = model.batch(model.generate(prompt, **options) for prompt in prompts)
        return sum(len(reply.token_ids) for reply in replies) / (time.perf_counter() - start)

    model.batch(model.generate(prompt, **greedy(min(options["max_tokens"], 2))) for prompt in prompts)
    return tokens_per_second


def _prefill(model: "Model", prompt: list[int]) -> float:
    model.reset()
    start = time.perf_counter()
    list(model.generate(prompt, **greedy(1)))
    return len(prompt) / (time.perf_counter() - start)
