"""Connections that do not wait for their clients for ever, as Uvicorn's own do."""

import asyncio
import resource
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_WAITING = 4096
_BYTES_A_SECOND = 1 << 14  # a request that comes at this rate has all the time it needs


def most_waiting() -> int:
    """Of silent connections, and of slow ones. Files must be left for those that are being answered."""
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return MAX_WAITING if files == resource.RLIM_INFINITY else min(MAX_WAITING, files // 3)


def connection_type(timeout: float) -> type[H11Protocol]:
    most = most_waiting()
    waiting: dict[Any, asyncio.TimerHandle] = {}  # for their clients; the longest wait is first

    class Connection(H11Protocol):
        _credit = 0.0

        def connection_made(self, transport: Any) -> None:
            super().connection_made(transport)
            self._watch()

        def connection_lost(self, exc: Exception | None) -> None:
            super().connection_lost(exc)
            self._stop_waiting()

        def data_received(self, data: bytes) -> None:
            if self.cycle and not self.cycle.response_complete:
                self._credit += len(data) / _BYTES_A_SECOND
            super().data_received(data)
            self._watch()

        def on_response_complete(self) -> None:
            super().on_response_complete()
            self._watch()

        def pause_writing(self) -> None:
            super().pause_writing()
            self._watch()

        def resume_writing(self) -> None:
            super().resume_writing()
            self._stop_waiting()
            self._watch()

        def _watch(self) -> None:
            cycle = self.cycle
            is_answering = cycle and not cycle.more_body and not cycle.response_complete
            if (is_answering and not self.flow.write_paused) or self not in self.connections:
                self._stop_waiting()
            elif self not in waiting:
                if len(waiting) >= most:
                    next(iter(waiting))._drop()
                waiting[self] = self.loop.call_later(timeout, self._expire)

        def _expire(self) -> None:
            if self._credit > 0.01:
                waiting[self], self._credit = (
                    self.loop.call_later(min(self._credit, timeout), self._expire),
                    0,
                )
            else:
                self._drop()

        def _drop(self) -> None:
            self._stop_waiting()
            self.transport.abort()

        def _stop_waiting(self) -> None:
            self._credit = 0
            if timer := waiting.pop(self, None):
                timer.cancel()

    return Connection
