"""Runs one server on Uvicorn, until a signal has drained it."""

import asyncio
import gc
import signal
import socket
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import uvicorn

from vdcores.server.app import Server
from vdcores.server.connections import connection_type, most_waiting
from vdcores.server.lobby import Lobby
from vdcores.server.settings import Settings


class _Draining(uvicorn.Server):
    """At its own deadline Uvicorn cancels the handlers, and their clients get no proper error."""

    def __init__(self, server: Server, listener: socket.socket, settings: Settings) -> None:
        # Named, so that the server behaves the same whichever other packages are installed.
        parts: dict[str, Any] = {"loop": "asyncio", "http": "h11", "ws": "none"}
        super().__init__(uvicorn.Config(server.app, log_level="error", access_log=False, **parts))
        self._server, self._listener, self._settings = server, listener, settings

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        timeout = self._settings.client_timeout_seconds
        connection = partial(connection_type(timeout), self.config, self.server_state, self.lifespan.state)
        self._lobby = Lobby(self._listener, connection, timeout, most_waiting())

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._lobby.close()
        deadline = asyncio.create_task(self._give_up())
        await super().shutdown(sockets)
        deadline.cancel()

    async def _give_up(self) -> None:
        await asyncio.sleep(self._settings.drain_seconds)
        self._server.close()
        await asyncio.sleep(1)  # clients that still read get their error
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def run(server: Server, listener: socket.socket, settings: Settings, on_ready: Callable[[], None]) -> None:
    http = _Draining(server, listener, settings)
    # Uvicorn raises the signal again once it has drained, which would spoil the exit status.
    signal.signal(signal.SIGTERM, http.handle_exit)
    # The engine's thread needs the GIL between steps, and must not wait the default 5 ms for it.
    sys.setswitchinterval(0.0005)
    gc.freeze()  # a collection stops every thread, and need not walk what has been loaded
    on_ready()
    http.run()
