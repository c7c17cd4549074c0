"""What every route does around its handler: the key, the body, the client's leaving, and errors."""

import asyncio
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vdcores import sandbox
from vdcores._core import DeviceError, InputError
from vdcores.protocol import Object
from vdcores.server.access import Access
from vdcores.server.errors import anthropic_error, openai_error, status_of
from vdcores.server.metrics import Metrics
from vdcores.server.transport import SMALL_BODY, Bodies, send_json, while_connected

T = TypeVar("T")


class Lanes:
    """Threads for work that grows with a request. What may be slow never keeps the rest waiting.

    More threads would starve the event loop. Work is dropped or ended when its client leaves.
    """

    def __init__(self) -> None:
        self._pools = {slow: ThreadPoolExecutor(4) for slow in (False, True)}

    async def run(self, slow: bool, work: Callable[[], T]) -> T:
        context, abandoned = copy_context(), threading.Event()
        context.run(sandbox.abandoned.set, abandoned)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._pools[slow], context.run, work)
        finally:
            abandoned.set()


@dataclass
class Call:
    """A request, as its handler sees it."""

    request: Request
    send: Send
    owner: str  # stands for the API key
    body: Object = field(default_factory=dict)
    is_large: bool = False

    def note(self, **facts: object) -> None:
        """Adds to the request's line in the log."""
        self.request.scope.get("log", {}).update(facts)


def speaks_anthropic(scope: Scope) -> bool:
    return "/v1/messages" in scope["path"] or "anthropic-version" in Headers(scope=scope)


@dataclass
class Endpoint:
    """An ASGI application. A handler returns its reply, or None if it has sent it."""

    handler: Callable[[Call], Awaitable[Object | None]]
    access: Access
    bodies: Bodies
    lanes: Lanes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        call = Call(request, send, self.access.require_key(request.headers))
        if call.owner:
            call.note(key=call.owner)
        try:
            if request.method != "POST":
                return await self._answer(call)
            async with self.bodies.read(request) as data, while_connected(receive):
                call.is_large = len(data) > SMALL_BODY
                parse = partial(self.bodies.parse, data)
                call.body = await self.lanes.run(True, parse) if call.is_large else parse()
                data.clear()
                await self._answer(call)
        except ClientDisconnect:
            call.note(client="left")

    async def _answer(self, call: Call) -> None:
        if (reply := await self.handler(call)) is not None:
            await send_json(call.send, reply)


@dataclass
class Refusing:
    """Middleware that answers what `check` or the application raises."""

    app: ASGIApp
    metrics: Metrics
    check: Callable[[Headers], None] = lambda _: None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started = False

        async def note_start(message: Message) -> None:
            nonlocal started
            started = True
            await send(message)

        try:
            self.check(Headers(scope=scope))
            await self.app(scope, receive, note_start)
        except Exception as error:
            if started:
                raise
            if not isinstance(error, HTTPException | InputError | DeviceError):
                traceback.print_exception(error)
            self.metrics.refusals.labels(status := status_of(error)).inc()
            body = (anthropic_error if speaks_anthropic(scope) else openai_error)(error)
            await send_json(send, body, status, (getattr(error, "headers", None) or {}).items())
