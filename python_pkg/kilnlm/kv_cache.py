"""Lends the pages of the KV cache to sequences, which share any prefix that is there already."""

from _blake2 import blake2b  # This is `hashlib`'s own, without the 4 MB of OpenSSL that it loads.
from array import array
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kilnlm.pages import Found, Pool
from kilnlm.plan import PAGE_BITS, Buffer, Plan


def enlarge_cache(plan: Plan, megabytes: float) -> None:
    """A plan comes with room for one context. No kernel depends on that, so its buffers can grow before the load."""
    buffers, limits = _caches(plan), plan["state"]
    contexts = min(max(megabytes * 10**6 / sum(buffer["bytes"] for buffer in buffers), 1), limits["max_outputs"])
    for buffer in buffers:
        pages = min(int(buffer["bytes"] // buffer["page_bytes"] * contexts), limits["max_pages"])
        buffer["bytes"] = pages * buffer["page_bytes"]


def is_enlarged(plan: Plan) -> bool:
    limits, buffers = plan["state"], _caches(plan)
    return any(
        each["bytes"] > each["page_bytes"] * limits["window_pages" if each["sliding"] else "pages"] for each in buffers
    )


class Layers(NamedTuple):
    """Those that see equally far back, and so need the same pages."""

    pool: Pool
    window: int
    most_pages: int
    """That one sequence holds at once."""
    half: int
    """Of each word of a page table."""


class Match(NamedTuple):
    """The longest prefix of a sequence that it can continue from."""

    length: int
    keys: list[bytes]
    found: list[list[Found]]
    """For each kind of layer, and each page."""


class KvCache:
    def __init__(self, plan: Plan, copy_page: Callable[[int, int], None]) -> None:
        """`copy_page` takes two entries of a page table, the source first."""
        limits, self.copy_page = plan["state"], copy_page
        self.page_size, self.table_size = limits["page_size"], limits["pages"]
        sizes = {buffer["sliding"]: buffer["bytes"] // buffer["page_bytes"] for buffer in _caches(plan)}
        self.kinds = [
            Layers(Pool(size), limits["window"], limits["window_pages"], 1)
            if sliding
            else Layers(Pool(size), self.table_size * self.page_size, self.table_size, 0)
            for sliding, size in sorted(sizes.items())
        ]

    def match(self, tokens: list[int], long: bool) -> Match:
        """Keys that were rotated for a `long` sequence serve no short one."""
        keys, size = [bytes([long])], self.page_size
        pages = [tokens[start : start + size] for start in range(0, len(tokens), size)]
        for page in pages[: len(tokens) // size]:
            keys.append(_next_key(keys[-1], page))
        found = [list(map(kind.pool.find, keys, pages)) for kind in self.kinds]
        length, earlier = len(tokens), None
        while length != earlier:
            earlier = length
            for kind, each in zip(self.kinds, found, strict=True):
                length = max(self._usable_lengths(each, kind.window, length), default=0)
        return Match(length, keys[: length // size + 1], found)

    def has_room(self, match: Match, length: int, others: list[tuple["Lease", int]]) -> bool:
        """Whether a new sequence could grow to that length, while the others each grow to theirs."""
        for index, (kind, found) in enumerate(zip(self.kinds, match.found, strict=True)):
            whole = found[self.first_page(kind, match.length) : match.length // self.page_size]
            # A window soon moves on from the pages that it shares.
            shared = 0 if kind.half else sum(kind.pool.is_held(page) for _, page in whole)
            promised = sum(max(self._pages(kind, end) - len(lease.spans[index].pages), 0) for lease, end in others)
            if self._pages(kind, length) - shared + promised > kind.pool.idle:
                return False
        return True

    def release_all(self, forget: bool = False) -> None:
        """Every lease is void afterwards."""
        for kind in self.kinds:
            kind.pool.release_all(forget)

    def first_page(self, kind: Layers, position: int) -> int:
        """The earliest that a token at this position reads."""
        return max(position - kind.window + 1, 0) // self.page_size

    def _pages(self, kind: Layers, length: int) -> int:
        return min(-(-length // self.page_size), kind.most_pages)

    def _usable_lengths(self, found: list[Found], window: int, limit: int) -> Iterator[int]:
        """A length is usable if the whole window before it is there."""
        unbroken_from = 0
        for start, (count, _) in zip(range(0, limit, self.page_size), found, strict=False):
            end = min(start + count, limit)
            if count and unbroken_from <= max(end - window + 1, 0):
                yield end
            if count < self.page_size:
                unbroken_from = start + self.page_size


@dataclass
class Span:
    """The run of pages that a sequence holds in one kind of layer."""

    kind: Layers
    first: int
    pages: deque[int] = field(default_factory=deque)


class Lease:
    """One sequence's pages. It writes only to those that it holds alone."""

    def __init__(self, cache: KvCache, match: Match, long: bool) -> None:
        self.long = long
        self.length = match.length
        """Tokens whose keys are in the cache, or will be once the steps submitted so far have run."""
        self.table = memoryview(bytearray(4 * cache.table_size)).cast("i")
        self.spans = [Span(kind, cache.first_page(kind, match.length)) for kind in cache.kinds]
        self._cache, self._keys, self._halves = cache, match.keys, self.table.cast("B").cast("H")
        whole, rest = divmod(match.length, cache.page_size)
        self._recorded, source = match.length - rest, 0
        for span, found in zip(self.spans, match.found, strict=True):
            for _, page in found[span.first : whole]:
                self._append(span, span.kind.pool.hold(page))
            if rest:
                self._append(span, span.kind.pool.take_to_continue(Found(rest, found[whole].page)))
                source |= found[whole].page << span.kind.half * PAGE_BITS
        if rest and source != self.table[whole]:
            cache.copy_page(source, self.table[whole])

    def grow(self, count: int) -> bool:
        """Get the pages for that many more tokens, if there are any left."""
        end = -(-(self.length + count) // self._cache.page_size)
        for span in self.spans:
            while span.first < self._cache.first_page(span.kind, self.length):
                span.kind.pool.release(span.pages.popleft())
                span.first += 1
            while span.first + len(span.pages) < end:
                if not span.kind.pool.idle:
                    return False
                self._append(span, span.kind.pool.take())
        return True

    def record(self, tokens: list[int]) -> None:
        """Offer what has been computed to other sequences. Tokens below zero are not known yet."""
        size, end = self._cache.page_size, self.length - (self.length > 0 and tokens[self.length - 1] < 0)
        for index in range(self._recorded // size, -(-end // size)):
            content = tokens[index * size : min(index * size + size, end)]
            for span in self.spans:
                if index >= span.first:
                    span.kind.pool.record(span.pages[index - span.first], self._keys[index], content)
            if len(content) == size:
                self._keys[index + 1 :] = [_next_key(self._keys[index], content)]
        self._recorded = end

    def release(self) -> None:
        """Last pages first, so that the start of a prompt, which more sequences share, outlives its end."""
        for span in self.spans:
            while span.pages:
                span.kind.pool.release(span.pages.pop())

    def _append(self, span: Span, page: int) -> None:
        self._halves[2 * (span.first + len(span.pages)) + span.kind.half] = page
        span.pages.append(page)


def _caches(plan: Plan) -> list[Buffer]:
    return [buffer for buffer in plan["buffers"].values() if "page_bytes" in buffer]


def _next_key(key: bytes, tokens: list[int]) -> bytes:
    # Users choose the tokens, and a collision would hand one of them another's keys.
    return blake2b(key + array("i", tokens).tobytes(), digest_size=32).digest()
