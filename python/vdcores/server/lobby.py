"""Holds new connections as bare sockets until they speak.

A transport and a protocol cost so much more that thousands of silent connections would stall the server.
"""

import asyncio
import selectors
import socket
from collections.abc import Callable
from contextlib import suppress

_AT_ONCE = 128  # sockets in one turn of the event loop


class Lobby:
    def __init__(
        self, listener: socket.socket, new_protocol: Callable[[], asyncio.Protocol], timeout: float, room: int
    ) -> None:
        self._listener, self._new_protocol, self._timeout, self._room = listener, new_protocol, timeout, room
        self._loop = asyncio.get_running_loop()
        self._selector = selectors.DefaultSelector()
        self._deadlines: dict[socket.socket, float] = {}  # the earliest first
        self._handovers: set[asyncio.Task[None]] = set()
        listener.setblocking(False)
        self._loop.add_reader(self._selector.fileno(), self._hear)
        self._tick()

    def close(self) -> None:
        """Those who have spoken are still served."""
        self._timer.cancel()
        self._loop.remove_reader(self._listener)
        self._loop.remove_reader(self._selector.fileno())
        self._listener.close()
        for client in list(self._deadlines):
            self._release(client)
        self._selector.close()

    def _tick(self) -> None:
        while self._deadlines and next(iter(self._deadlines.values())) < self._loop.time():
            self._release(next(iter(self._deadlines)))
        self._loop.add_reader(self._listener, self._accept)
        self._timer = self._loop.call_later(0.1, self._tick)

    def _accept(self) -> None:
        for _ in range(_AT_ONCE):
            try:
                client, _address = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError:  # out of files, until the next tick at least
                self._loop.remove_reader(self._listener)
                return
            if not self._admit(client):
                if len(self._deadlines) >= self._room:
                    self._release(next(iter(self._deadlines)))
                self._deadlines[client] = self._loop.time() + self._timeout
                self._selector.register(client, selectors.EVENT_READ, client)

    def _hear(self) -> None:
        for key, _ in self._selector.select(0)[-_AT_ONCE:]:
            self._release(key.data)

    def _release(self, client: socket.socket) -> None:
        del self._deadlines[client]
        self._selector.unregister(client)
        if not self._admit(client):
            client.close()

    def _admit(self, client: socket.socket) -> bool:
        """Hands over a client that has spoken, or closes one that has left. False if it is silent."""
        try:
            has_spoken = bool(client.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except BlockingIOError:
            return False
        except OSError:
            has_spoken = False
        if has_spoken:
            self._handovers.add(task := self._loop.create_task(self._hand_over(client)))
            task.add_done_callback(self._handovers.discard)
        else:
            client.close()
        return True

    async def _hand_over(self, client: socket.socket) -> None:
        with suppress(OSError):
            await self._loop.connect_accepted_socket(self._new_protocol, client)
