"""Copies a page of the cache, so that a sequence can go on from the middle of one that another still needs."""

from dataclasses import dataclass

from kilnlm_compile.kernels.builder import Builder
from kilnlm_compile.kernels.state import Heads, State

VECTOR_BYTES = 16


@dataclass(frozen=True)
class CopyPage:
    heads: Heads
    name = "copy"

    @property
    def grid(self) -> tuple[int, int]:
        return self.heads.kv, 1

    def emit(self, k: Builder) -> None:
        cache, pages = k.buffer("cache", "uint32x4"), State(k).copied_pages(self.heads)
        unit = VECTOR_BYTES // self.heads.element_bytes
        source, destination = (k.let(self.heads.keys_at(page, k.group, unit)) for page in pages)
        with k.spread(self.heads.head_elements // unit) as index:
            cache[destination + index] = cache[source + index]
