"""What a kernel case is written with: buffers that have contents, a step's state, and the expected results."""

import numpy as np

from kilnlm import plan
from kilnlm.state import HostState
from kilnlm_compile.graph import Graph
from kilnlm_compile.kernels.state import PAGE, state_layout

CONTEXT = 2048
EPS = 1e-5
# Sequences have interleaved, shuffled pages.
SEQUENCES = 2
SAMPLER_WORDS = 8192


class Rig:
    def __init__(self, operators, resources, bounds, key_run, tolerance):
        self.layout = state_layout(128, CONTEXT * SEQUENCES)
        self.layout["words"] += SAMPLER_WORDS
        self.ops = operators(Graph(resources), bounds, self.layout, "layers", EPS)
        self.rng = np.random.default_rng(0)
        self.key_run, self.quantized_tolerance = key_run, tolerance
        self.host = host = HostState(self.layout)
        self.state, self.tokens, self.outputs = map(np.asarray, (host.words, host.tokens, host.outputs))
        self.contents, self.expected = {}, {}

    def normal(self, *shape):
        return self.rng.standard_normal(shape, np.float32)

    def buffer(self, name, array):
        self.contents[name] = array.copy()
        return self.ops.graph.persistent(name, array.nbytes // 4, [name])

    def expect(self, name, array, relative):
        self.expected[name] = array.astype(self.contents[name].dtype), relative * float(np.abs(array).max())

    def place(self, runs):
        """Lay out one run of (first position, tokens) for each sequence. Returns each token's position and pages."""
        needed = [-(-(first + count) // PAGE) for first, count in runs]
        self.page_count = sum(needed) + 1
        tables = np.split(self.rng.permutation(self.page_count), np.cumsum(needed))
        placed = []
        for sequence, (first, count) in enumerate(runs):
            at = self.layout["lists_at"] + sequence * CONTEXT // PAGE
            self.state[at : at + needed[sequence]] = tables[sequence] * (1 + 2**plan.PAGE_BITS)
            for position in range(first, first + count):
                self.tokens[len(placed), [plan.TOKEN_POSITION, plan.TOKEN_PAGE_TABLE]] = position, at
                placed.append((position, tables[sequence]))
        self.state[plan.TOKEN_COUNT] = len(placed)
        return placed

    def stored_cache(self, cache):
        """From `[page, head, keys or values, slot, dim]` to the layout that kernels use."""
        pages, heads, _, _, dim = cache.shape
        keys = cache[:, :, 0].reshape(pages, heads, PAGE, dim // self.key_run, self.key_run).swapaxes(2, 3)
        return np.stack([keys.reshape(pages, heads, PAGE, dim), cache[:, :, 1]], 2).astype(np.float16)

    def stored_bytes(self, codes, scales):
        """The same for an 8-bit cache, whose scales have no `dim`."""
        pages, heads, _, _, dim = codes.shape
        key_run, slot_run = (4, 4) if self.key_run == 1 else (self.key_run, 1)
        keys = codes[:, :, 0].reshape(pages, heads, PAGE, -1, key_run).swapaxes(2, 3)
        values = codes[:, :, 1].reshape(pages, heads, -1, slot_run, dim).swapaxes(3, 4)
        parts = keys, values, scales.view(np.int8)
        return np.concatenate([part.reshape(pages, heads, -1) for part in parts], 2)
