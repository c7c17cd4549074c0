"""The responses that `previous_response_id` can continue."""

from collections import OrderedDict, defaultdict
from dataclasses import dataclass

from vdcores.server.errors import Refusal


@dataclass(frozen=True)
class Stored:
    """As JSON in ASCII, so that its size is known."""

    items: str  # the input, with that of the responses before it
    response: str

    @property
    def size(self) -> int:
        return len(self.items) + len(self.response) + 512  # and what holds them


class Store:
    """Each API key has an equal share of the memory, and loses its least recently used responses first."""

    def __init__(self, max_bytes: int, keys: int) -> None:
        self._share = max_bytes // max(keys, 1)
        self._entries: defaultdict[str, OrderedDict[str, Stored]] = defaultdict(OrderedDict)
        self._sizes: defaultdict[str, int] = defaultdict(int)

    @property
    def is_on(self) -> bool:
        return self._share > 0

    def put(self, owner: str, identity: str, stored: Stored) -> None:
        if stored.size <= self._share:
            self._entries[owner][identity] = stored
            self._sizes[owner] += stored.size
        while self._sizes[owner] > self._share:
            self.delete(owner, next(iter(self._entries[owner])))

    def get(self, owner: str, identity: str, param: str | None = None) -> Stored:
        if identity not in self._entries[owner]:
            cause = "it may have been dropped for newer ones" if self.is_on else "this server keeps none"
            message = f"the response {identity!r:.100} was not found; {cause}"
            raise Refusal(404, message, code="previous_response_not_found" if param else None, param=param)
        self._entries[owner].move_to_end(identity)
        return self._entries[owner][identity]

    def delete(self, owner: str, identity: str) -> None:
        self._sizes[owner] -= self.get(owner, identity).size
        del self._entries[owner][identity]
