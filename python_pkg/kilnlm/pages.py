"""The pages of one kind of layer: who holds them, and which tokens' keys are still in them."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple


class Found(NamedTuple):
    length: int
    """How many of the tokens wanted the page starts with."""
    page: int


class Pool:
    """A page that nobody holds keeps its content until it is needed, least recently used first.

    Content is named by a key, which stands for all the tokens before the page, and by the page's own tokens.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._contents: dict[int, tuple[bytes, list[int]]] = {}
        self.release_all()

    @property
    def idle(self) -> int:
        return len(self._idle)

    @property
    def filled(self) -> int:
        return len(self._contents)

    def release_all(self, forget: bool = False) -> None:
        """Works from the contents alone, which are true at every moment, so it also repairs an interrupted change."""
        if forget:
            self._contents.clear()
        self._holders = [0] * self.size
        empty = (page for page in range(self.size) if page not in self._contents)
        self._idle = OrderedDict.fromkeys([*empty, *self._contents])
        self._by_key: dict[bytes, set[int]] = {}
        for page, (key, _) in self._contents.items():
            self._by_key.setdefault(key, set()).add(page)

    def find(self, key: bytes, tokens: list[int]) -> Found:
        pages = self._by_key.get(key, ())
        return max((Found(common_prefix(self._contents[page][1], tokens), page) for page in pages), default=Found(0, 0))

    def is_held(self, page: int) -> bool:
        return self._holders[page] > 0

    def hold(self, page: int) -> int:
        self._idle.pop(page, None)
        self._holders[page] += 1
        return page

    def release(self, page: int) -> None:
        self._holders[page] -= 1
        if not self._holders[page]:
            self._idle[page] = None
            self._idle.move_to_end(page, last=page in self._contents)

    def take(self, page: int | None = None) -> int:
        """Hold an idle page for writing."""
        page = next(iter(self._idle)) if page is None else page
        if content := self._contents.pop(page, None):
            self._by_key[content[0]].remove(page)
            if not self._by_key[content[0]]:
                del self._by_key[content[0]]
        return self.hold(page)

    def take_to_continue(self, found: Found) -> int:
        """A page to write on after what was found: that very page if nothing is lost by it, or if there is no other."""
        if self.is_held(found.page):
            return self.take()
        self._idle.move_to_end(found.page)
        return self.take(found.page if len(self._contents[found.page][1]) == found.length else None)

    def record(self, page: int, key: bytes, tokens: list[int]) -> None:
        self._contents[page] = key, tokens
        self._by_key.setdefault(key, set()).add(page)


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
