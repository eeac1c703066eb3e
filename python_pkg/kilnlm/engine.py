"""Turns token ids into steps of a plan, and keeps track of what the KV cache holds."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kilnlm import plan as layout
from kilnlm.devices.base import Call, Device
from kilnlm.errors import KilnError
from kilnlm.plan import Plan, Stage
from kilnlm.state import HostState

LAST_SAMPLED = -1


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Engine:
    """One sequence over one device. Streams may interleave: each restores its own tokens before it steps."""

    def __init__(self, plan: Plan, device: Device, vocab_size: int) -> None:
        self.device = device
        self._plan = plan
        self._vocab_size = vocab_size
        self._limits = plan["state"]
        self._state = HostState(self._limits)
        self._lock = threading.Lock()
        self._closed = False
        self._cached: list[int] = []
        # The furthest that the cache has been written since it was last empty, and how its keys are rotated.
        self._reach, self._long = 0, False
        # The stream that stepped last, and the step that was queued ahead for it.
        self._owner: list[int] | None = None
        self._ahead: Callable[[], bytes] | None = None

    def generate(self, prompt: Sequence[int], sampling: Sampling, max_tokens: int) -> Iterator[int]:
        """Yield exactly `max_tokens` ids. The caller keeps prompt and output within the context."""
        tokens = list(prompt)
        for remaining in reversed(range(max_tokens)):
            with self._lock:
                token = self._next_token(tokens, sampling, more=remaining > 0)
            tokens.append(token)
            yield token

    def logits(self, tokens: Sequence[int], skip: int = 0) -> NDArray[np.float32]:
        """One row for each position after the first `skip`, computed from the start whatever the cache holds."""
        result = np.empty((len(tokens) - skip, self._vocab_size), np.float32)
        with self._lock:
            self._rewind(0, len(tokens))
            for start in range(0, len(tokens), self._limits["max_tokens"]):
                batch = tokens[start : start + self._limits["max_tokens"]]
                self._extend(batch)
                for first in range(max(skip - start, 0), len(batch), self._limits["max_outputs"]):
                    rows = range(first, min(first + self._limits["max_outputs"], len(batch)))
                    result[start + rows.start - skip : start + rows.stop - skip] = self._head(rows)
        return result

    def last_logits(self) -> NDArray[np.float32]:
        """The logits that the latest step sampled from."""
        with self._lock:
            self._check_open()
            return np.frombuffer(self.device.read(layout.LOGITS, 4 * self._vocab_size)(), np.float32)

    def reset(self) -> None:
        with self._lock:
            self._forget(0)

    def close(self) -> None:
        with self._lock:
            self._forget(0)
            self._closed = True
            self.device.close()

    def _next_token(self, tokens: list[int], sampling: Sampling, more: bool) -> int:
        resumed = self._owner is tokens and self._long == self._is_long(len(tokens))
        # Cleared while the step runs, so that an interrupt leaves nothing half-true behind.
        self._owner = None
        if resumed and self._ahead:
            pending = self._ahead
            self._cached.append(tokens[-1])
        else:
            if not resumed:
                self._prepare(tokens, sampling)
            pending = self._sample(tokens[len(self._cached) :], len(self._cached))
            self._cached += tokens[len(self._cached) :]
        ahead = more and self.device.asynchronous and self._long == self._is_long(len(tokens) + 1)
        self._ahead = self._sample([LAST_SAMPLED], len(tokens)) if ahead else None
        token = int.from_bytes(pending(), "little")
        self._owner = tokens
        return token

    def _prepare(self, tokens: list[int], sampling: Sampling) -> None:
        """Load the sampling settings, and cache all of `tokens` but a last batch, which is never empty."""
        shared = 0
        for cached, wanted in zip(self._cached, tokens[:-1], strict=False):
            if cached != wanted:
                break
            shared += 1
        self._rewind(shared, len(tokens))
        batch = self._limits["max_tokens"]
        for start in range(len(self._cached), len(tokens) - batch, batch):
            self._extend(tokens[start : start + batch])
        top_k = min(sampling.top_k, self._vocab_size)
        self._state.set_sampling(0, sampling.temperature, top_k, sampling.top_p, sampling.seed)

    def _extend(self, batch: Sequence[int]) -> None:
        self._submit(self._layers(batch, len(self._cached)))
        self._cached += batch

    def _sample(self, batch: Sequence[int], position: int) -> Callable[[], bytes]:
        self._state.outputs[0, layout.OUTPUT_TOKEN] = len(batch) - 1
        self._submit(self._layers(batch, position), self._call("head", 1), self._call("sample", 1))
        return self.device.read(layout.SAMPLED, 4)

    def _head(self, rows: range) -> NDArray[np.float32]:
        self._state.outputs[: len(rows), layout.OUTPUT_TOKEN] = rows
        self._submit(self._call("head", len(rows)))
        data = self.device.read(layout.LOGITS, 4 * len(rows) * self._plan["logits_stride"])()
        return np.frombuffer(data, np.float32).reshape(len(rows), -1)[:, : self._vocab_size]

    def _layers(self, batch: Sequence[int], position: int) -> Call:
        end = position + len(batch)
        self._reach = max(self._reach, end)
        self._state.tokens[: len(batch), layout.TOKEN_ID] = batch
        self._state.tokens[: len(batch), layout.TOKEN_POSITION] = range(position, end)
        return self._call("layers", len(batch), end)

    def _call(self, stage: Stage, rows: int, context: int = 0) -> Call:
        self._state.words[layout.ROW_COUNT[stage]] = rows
        for index, program in enumerate(self._plan["stages"][stage]):
            if rows <= program["max_rows"] and context <= program["max_context"]:
                return Call(stage, index, rows)
        raise KilnError(f"This model's plan cannot run {rows} tokens at a context of {context}.")

    def _submit(self, *calls: Call) -> None:
        self._check_open()
        self.device.submit(self._state.words, calls)

    def _check_open(self) -> None:
        if self._closed:
            raise KilnError("The model is closed.")

    def _is_long(self, length: int) -> bool:
        return length > self._limits.get("rope_switch", length)

    def _rewind(self, keep: int, length: int) -> None:
        """Keep that many cached tokens for a sequence of this length, or none if their keys would not serve it."""
        limits, long = self._limits, self._is_long(length)
        overwritten = self._reach - limits.get("window_pages", limits["pages"]) * limits["page_size"]
        usable = long == self._long and max(keep - limits.get("window", keep), 0) >= overwritten
        self._forget(keep if usable else 0)
        if "rope_switch" in limits:
            self._state.words[layout.LONG_ROPE] = self._long = long

    def _forget(self, keep: int) -> None:
        del self._cached[keep:]
        if not keep:
            self._reach = 0
        self._owner = self._ahead = None
