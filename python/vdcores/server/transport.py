"""Bodies in, and replies out for as long as the client stays."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Iterable
from contextlib import asynccontextmanager
from itertools import chain

from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Send

from vdcores._core import DeviceError, InputError
from vdcores.files import parse_object
from vdcores.protocol import Object
from vdcores.server.answers import Answer
from vdcores.server.encoding import fragments
from vdcores.server.errors import Refusal
from vdcores.streams import AsyncStream

SMALL_BODY = 1 << 16
_LARGEST_BODIES_AT_ONCE = 32
# Millions of tiny values would take the parser seconds. Each kind needs this many bytes of the limit.
_COSTLY_MARKS = {"opening brackets": (b"[{", 32), "commas": (b",", 6)}
_PACKET = 1 << 16
_TURN_SECONDS = 0.005  # how long one reply may keep the event loop
_JSON_HEADERS = [(b"content-type", b"application/json")]
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Bodies:
    """Reads bodies, and bounds the memory of all the large ones together."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._held = 0

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytearray]:
        too_large = Refusal(413, f"the request is larger than the limit of {self._limit} bytes")
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise too_large
        data, counted = bytearray(), 0
        try:
            async for piece in request.stream():
                data += piece
                if len(data) > self._limit:
                    raise too_large
                if len(data) > SMALL_BODY:
                    self._held, counted = self._held + len(data) - counted, len(data)
                    if self._held > _LARGEST_BODIES_AT_ONCE * self._limit:
                        message = "the server holds too many large requests; try again soon"
                        raise Refusal(429, message, headers={"retry-after": "1"})
            yield data
        finally:
            self._held -= counted

    def parse(self, data: bytearray) -> Object:
        for name, (marks, cost) in _COSTLY_MARKS.items():
            if sum(map(data.count, marks)) > (most := max(self._limit // cost, 2 * SMALL_BODY)):
                raise Refusal(413, f"the request is too long: it has more than {most} {name}")
        return parse_object(bytes(data), "the request")


@asynccontextmanager
async def while_connected(receive: Receive) -> AsyncIterator[None]:
    """Interrupts its block with ClientDisconnect when the client leaves. The body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        deadline.reschedule(0)

    try:
        async with asyncio.timeout(None) as deadline:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        raise ClientDisconnect from None


class _Turns:
    """Lets the event loop's other tasks run, now and then, in work that never has to wait."""

    def __init__(self) -> None:
        self._end = time.perf_counter() + _TURN_SECONDS

    async def take(self) -> None:
        if time.perf_counter() > self._end:
            await asyncio.sleep(0)
            self._end = time.perf_counter() + _TURN_SECONDS


class _Writer:
    """Sends text in packets, so that it waits for a client that reads slowly."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._held: list[str] = []
        self._size = 0

    async def write(self, texts: Iterable[str]) -> None:
        for text in texts:
            self._held.append(text)
            self._size += len(text)
            if self._size > _PACKET:
                await self.flush()
                await asyncio.sleep(0)  # a lost connection is noticed here, before the next write

    async def flush(self, last: bool = False) -> None:
        data = "".join(self._held).encode(errors="backslashreplace")
        self._held, self._size = [], 0
        if data or last:
            await self._send({"type": "http.response.body", "body": data, "more_body": not last})


async def send_json(
    send: Send, body: object, status: int = 200, headers: Iterable[tuple[str, str]] = ()
) -> None:
    turns, texts, size = _Turns(), [], 0
    for text in fragments(body):
        texts.append(text)
        size += len(text) if text.isascii() else len(text.encode(errors="backslashreplace"))
        await turns.take()
    fields = [*_JSON_HEADERS, (b"content-length", b"%d" % size)]
    fields += [(name.encode(), value.encode()) for name, value in headers]
    await send({"type": "http.response.start", "status": status, "headers": fields})
    writer = _Writer(send)
    await writer.write(texts)
    await writer.flush(last=True)


async def _events(stream: AsyncStream, answer: Answer) -> AsyncIterator[Iterable[Object]]:
    turns = _Turns()
    async for position, delta in stream:
        if answer.needs_prompt(position):
            await asyncio.to_thread(answer.take_prompt, position)
        yield answer.push(position, delta)
        if not stream.is_drained:
            await turns.take()


async def send_whole(send: Send, stream: AsyncStream, answer: Answer) -> None:
    async for _ in _events(stream, answer):
        pass
    await send_json(send, answer.whole())


async def send_stream(send: Send, stream: AsyncStream, answer: Answer) -> None:
    writer = _Writer(send)

    def write(events: Iterable[Object]) -> Awaitable[None]:
        return writer.write(chain.from_iterable(map(answer.frame, events)))

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        async for events in _events(stream, answer):
            await write(events)
            if stream.is_drained and stream.is_running:
                await writer.flush()
        await write(answer.end())
    except (InputError, DeviceError) as error:
        await write(answer.fail(error))
    await writer.write([answer.last_line])
    await writer.flush(last=True)
