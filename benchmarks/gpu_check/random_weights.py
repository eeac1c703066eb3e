"""Weights in the stored format, at the size of a freshly initialised model's, so that its logits mean something."""

import zlib
from functools import cache

import numpy as np

# Tensors are windows onto one pool for each kind of matrix, so that a large model costs the host little memory.
WINDOWS = 512
# An odd count, so that the pool's repeats do not line up with rows.
DISTINCT_BLOCKS = 10007
POOL_BYTES = 25 * 2**20


def random_tensor(described, name):
    tensor, seed = described[name], zlib.crc32(name.encode())
    rng, count = np.random.default_rng(seed), tensor["bytes"] // 4
    if tensor["kind"] == "rope":
        return (2.0**29 * 1e-4 ** (np.arange(count) / count)).astype(np.uint32).view(np.uint8)
    if tensor["kind"] == "gain":
        return (rng.uniform(0.5, 1.5, count) * tensor["size"]).astype(np.float32).view(np.uint8)
    # Two blocks are a multiple of 64 bytes, as tensors in an artifact are.
    start = seed % WINDOWS * 8 * tensor["block_words"]
    pool = _pool(tensor["bits"], tensor["block_words"], tensor["scales_at"], tensor["columns"])
    return pool[start : start + tensor["bytes"]]


@cache
def _pool(bits, block_words, scales_at, columns):
    rng = np.random.default_rng(bits * columns)
    blocks = rng.integers(2**32, size=(DISTINCT_BLOCKS, block_words), dtype=np.uint32)
    halves = blocks.view(np.float16)
    if bits == 16:
        halves[:] = rng.standard_normal(halves.shape) / columns**0.5
    else:
        # Uniform codes have this spread, and a scale's random sign cancels their mean.
        spread = 2**bits / 12**0.5
        halves[:, 2 * scales_at :] = rng.standard_normal((DISTINCT_BLOCKS, 16)) / (spread * columns**0.5)
    size = POOL_BYTES + WINDOWS * 8 * block_words
    memory = np.empty(size + 64, np.uint8)
    pool = memory[-memory.ctypes.data % 64 :][:size]
    pool[:] = np.resize(blocks.view(np.uint8), size)
    return pool
