"""Bodies in, and replies out for as long as the client stays."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from vdcores._core import DeviceError, InputError
from vdcores.files import LONG_JSON, parse_object
from vdcores.model import LateInputError
from vdcores.server.answers import Object, TextAnswer, error_body, usage
from vdcores.streams import AsyncStream

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def json_response(body: Object, status: int = 200) -> Response:
    """Escapes all but ASCII, so that half a surrogate pair in a client's text can be echoed."""
    return Response(json.dumps(body), status, media_type="application/json")


def status_of(error: Exception) -> int:
    if isinstance(error, HTTPException):
        return error.status_code
    return 400 if isinstance(error, InputError) and not isinstance(error, LateInputError) else 500


async def read_body(request: Request, limit: int) -> dict[str, Any]:
    too_large = HTTPException(413, f"the request is larger than the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > limit:
                raise too_large
    except ClientDisconnect:
        raise InputError("the client left before it had sent the request") from None
    parse = partial(parse_object, bytes(data), "the request")
    return await asyncio.to_thread(parse) if len(data) > LONG_JSON else parse()


@dataclass
class Generation:
    """The response to a running request. However it ends, the request is freed."""

    stream: AsyncStream
    answer: TextAnswer
    streaming: bool
    include_usage: bool
    on_end: Callable[[], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        watcher = asyncio.create_task(self._cancel_on_disconnect(receive))
        try:
            if self.streaming:
                await self._send_events(send)
            else:
                async for _ in self.stream:
                    pass
                whole = await asyncio.to_thread(self.answer.whole, self.stream.results)
                await json_response(whole)(scope, receive, send)
        finally:
            watcher.cancel()
            self.stream.cancel()
            self.on_end()

    async def _cancel_on_disconnect(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self.stream.cancel()

    async def _send_events(self, send: Send) -> None:
        async def event(data: Object) -> None:
            line = f"data: {json.dumps(data)}\n\n".encode()
            await send({"type": "http.response.body", "body": line, "more_body": True})

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        no_usage = {"usage": None} if self.include_usage else {}
        try:
            opening = self.answer.opening()  # sent with the first token, so clients can time that
            async for position, delta in self.stream:
                for chunk in (*opening, self.answer.token_chunk(position, delta)):
                    await event(chunk | no_usage)
            if self.include_usage:
                await event(self.answer.chunk([]) | {"usage": usage(self.stream.results)})
        except (InputError, DeviceError) as error:
            await event(error_body(status_of(error), str(error)))
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})
