"""The log of requests. It holds none of their text."""

import os
import queue
import threading
import time
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

_PROBES = ("/health", "/metrics")


class RequestLog:
    """Middleware that writes a line when a request ends. A handler adds to it through `scope["log"]`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        # Standard error may be a pipe that nobody reads, which must cost lines and not stop the server.
        self._lines: queue.Queue[str | None] = queue.Queue(10_000)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            try:
                return await self._app(scope, receive, send)
            finally:  # the application's lifespan is over
                self._put(None)
                self._writer.join(1)
        start, status = time.perf_counter(), None
        notes = scope["log"] = {}

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, note_status)
        finally:
            if status != 200 or scope["path"] not in _PROBES:
                client = quote((scope.get("client") or "-")[0][:64], safe=":")
                words = [f"{datetime.now(UTC):%FT%TZ}", client, quote(scope["method"][:16])]
                words += [quote(scope["path"][:200], errors="replace"), str(status or "-")]
                words += [f"{1000 * (time.perf_counter() - start):.0f}ms"]
                self._put(" ".join(words + [f"{key}={value}" for key, value in notes.items()]))

    def _put(self, line: str | None) -> None:
        with suppress(queue.Full):
            self._lines.put_nowait(line)

    def _write(self) -> None:
        while (line := self._lines.get()) is not None:
            with suppress(OSError):
                os.write(2, f"{line}\n".encode())
