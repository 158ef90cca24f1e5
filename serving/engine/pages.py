"""The pages of the KV cache: who uses them, and which hold a prefix that can be used again."""

from collections import OrderedDict


class Pages:
    """Page 0 is never given out: padding writes there. A freed page keeps its content until it is needed again."""

    def __init__(self, count: int):
        self.count = count - 1
        self._users = [0] * count
        self._free = OrderedDict.fromkeys(range(1, count))  # the next to be overwritten comes first
        self._by_prefix: dict[bytes, int] = {}
        self._prefix_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        page, _ = self._free.popitem(last=False)
        if page in self._prefix_of:
            del self._by_prefix[self._prefix_of.pop(page)]
        self._users[page] = 1
        return page

    def share(self, prefix: bytes) -> int | None:
        """The page that ends the prefix with this digest, if there is one."""
        if (page := self._by_prefix.get(prefix)) is not None:
            self._free.pop(page, None)
            self._users[page] += 1
        return page

    def publish(self, page: int, prefix: bytes) -> None:
        if prefix not in self._by_prefix:
            self._by_prefix[prefix], self._prefix_of[page] = page, prefix

    def release(self, pages: list[int]) -> None:
        """A prefix loses its end first, and pages that hold no prefix go before any that do."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._prefix_of)
