"""The routes."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from vdcores import protocol
from vdcores._core import DeviceError, InputError
from vdcores.model import Model, notice
from vdcores.params import SamplingParams
from vdcores.protocol import get
from vdcores.server.answers import ChatAnswer, Object, TextAnswer, error_body
from vdcores.server.metrics import Metrics
from vdcores.server.settings import Settings
from vdcores.server.transport import Generation, json_response, read_body, status_of
from vdcores.streams import AsyncRunner

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's
_ADAPTER_KEYS = {"lora_name", "lora_path"}
_TOKENIZE_KEYS = {"model", "prompt", "messages", "tools", "chat_template_kwargs"}
_TOKENIZE_KEYS |= {"add_generation_prompt", "add_special_tokens"}


class Server:
    """`app` is an ASGI application. Work that grows with a request's size leaves its event loop."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._runner = AsyncRunner(model, self)
        self._metrics = Metrics(model.engine)
        self._created = int(time.time())
        self._admitted = 0  # sequences, from a request's arrival to the end of its response
        # These take time on their first use, which should not be some request's.
        with suppress(InputError):
            _ = model.grammars
        try:
            model.template.render([{"role": "user", "content": "Hello"}])
        except InputError as error:
            notice(f"Chat requests may fail: {error}")
        routes = [
            Route("/health", self._health),
            Route("/metrics", self._prometheus),
            self._route("GET", "/v1/models", self._models),
            self._route("GET", "/v1/models/{name:path}", self._models),
            self._route("POST", "/v1/completions", self._completions),
            self._route("POST", "/v1/chat/completions", self._chat),
            self._route("POST", "/tokenize", self._tokenize),
            self._route("POST", "/detokenize", self._detokenize),
        ]
        if settings.lora_routes:
            routes.append(self._route("POST", "/v1/load_lora_adapter", self._load_adapter))
            routes.append(self._route("POST", "/v1/unload_lora_adapter", self._unload_adapter))
        errors = (HTTPException, InputError, DeviceError, Exception)
        handlers: dict[Any, Any] = dict.fromkeys(errors, self._refuse)
        self.app = Starlette(routes=routes, exception_handlers=handlers, lifespan=self._lifespan)

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self.close()

    def close(self) -> None:
        """Ends the running requests with an error."""
        self._runner.close()

    def _route(
        self, method: str, path: str, handler: Callable[[Object], Awaitable[Object | ASGIApp]]
    ) -> Route:
        """A route behind the API key. Its handler gets the body, or the path's parameters."""

        async def endpoint(request: Request) -> ASGIApp:
            self._check_key(request.headers.get("authorization", ""))
            if method == "POST":
                result = await handler(await read_body(request, self._settings.max_body_bytes))
            else:
                result = await handler(dict(request.path_params))
            return json_response(result) if isinstance(result, dict) else result

        return Route(path, endpoint, methods=[method])

    def _check_key(self, authorization: str) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        expected = self._settings.api_key.encode()
        if scheme.lower() != b"bearer" or not hmac.compare_digest(key.strip(), expected):
            raise HTTPException(401, "the API key is missing or wrong")

    async def _refuse(self, _: Request, error: Exception) -> Response:
        status = status_of(error)
        self._metrics.refusals.labels(status).inc()
        message = error.detail if isinstance(error, HTTPException) else str(error)
        response = json_response(error_body(status, message), status)
        response.headers.update(getattr(error, "headers", None) or {})
        return response

    async def check_health(self) -> None:
        """After a fault, only a step that succeeds shows that the device works, so this runs one."""
        if self._runner.failure or not self._model.engine.stats().healthy:
            probe = self._model.prepare([0], SamplingParams(max_tokens=1, temperature=0), None)
            async for _ in self._runner.start([probe]):
                pass

    async def _health(self, _: Request) -> Response:
        try:
            await self.check_health()
        except DeviceError as error:
            raise HTTPException(503, str(error)) from None
        return json_response({"status": "ok", "device": self._model.info.device})

    async def _prometheus(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _models(self, path: Object) -> Object:
        base = self._settings.model_name
        common: Object = {"object": "model", "created": self._created, "owned_by": "vdcores"}
        common["max_model_len"] = self._model.info.max_model_len
        if "name" in path:
            parent = base if self._adapter(path["name"]) else None
            return {"id": path["name"], "parent": parent, **common}
        adapters = [{"id": name, "parent": base} for name in self._model.engine.adapters()]
        cards: list[Object] = [{"id": base, "parent": None}, *adapters]
        return {"object": "list", "data": [{**card, **common} for card in cards]}

    def _model_name(self, body: Object) -> str:
        return str(get(body, "model", str, "") or self._settings.model_name)

    def _adapter(self, name: str) -> str | None:
        if name == self._settings.model_name:
            return None
        if name not in self._model.engine.adapters():
            raise HTTPException(404, f"the model {name!r:.100} does not exist; see /v1/models")
        return name

    async def _chat(self, body: Object) -> ASGIApp:
        return await self._generate(body, ChatAnswer)

    async def _completions(self, body: Object) -> ASGIApp:
        return await self._generate({"max_tokens": _DEFAULT_COMPLETION_TOKENS} | body, TextAnswer)

    async def _generate(self, body: Object, kind: type[TextAnswer]) -> ASGIApp:
        name = self._model_name(body)
        arguments = (self._model, body, self._adapter(name))
        streaming = get(body, "stream", bool, False)
        include_usage = get(get(body, "stream_options", dict, {}), "include_usage", bool, False)
        with_ids = get(body, "return_token_ids", bool, False)
        self._admit(1)
        try:
            if kind is ChatAnswer:
                requests = [await asyncio.to_thread(protocol.chat_request, *arguments)]
            else:
                requests = await asyncio.to_thread(protocol.completion_requests, *arguments)
        finally:
            self._admitted -= 1
        sequences = len(requests) * requests[0].params.n
        self._admit(sequences)
        try:
            stream = self._runner.start(requests)
        except Exception:
            self._admitted -= sequences
            raise

        def on_end() -> None:
            self._admitted -= sequences
            for result in stream.results:
                self._metrics.record(result)

        answer = kind(self._model, name, requests[0].params, with_ids)
        return Generation(stream, answer, streaming, include_usage, on_end)

    def _admit(self, sequences: int) -> None:
        room = self._model.info.max_num_seqs + self._settings.max_queue
        if sequences > room:
            raise InputError(f"the request has {sequences} sequences, and the batch and queue hold {room}")
        if self._admitted + sequences > room:
            message = f"the queue of {self._settings.max_queue} sequences is full; try again soon"
            raise HTTPException(429, message, {"retry-after": "1"})
        self._admitted += sequences

    async def _tokenize(self, body: Object) -> Object:
        protocol.refuse_other_keys(body, _TOKENIZE_KEYS)
        self._adapter(self._model_name(body))
        if "prompt" in body and "messages" in body:
            raise InputError("give a prompt or messages, not both")

        def encode() -> list[int]:
            if "messages" in body:
                text = self._model.template.render(
                    body["messages"],
                    get(body, "tools", list, None),
                    get(body, "chat_template_kwargs", dict, None),
                    get(body, "add_generation_prompt", bool, True),
                )
            elif (text := get(body, "prompt", str, None)) is None:
                raise InputError("the request has no prompt and no messages")
            special = get(body, "add_special_tokens", bool, "messages" not in body)
            return self._model.encode(text, special)

        tokens = await asyncio.to_thread(encode)
        limit = self._model.info.max_model_len
        return {"tokens": tokens, "count": len(tokens), "max_model_len": limit}

    async def _detokenize(self, body: Object) -> Object:
        protocol.refuse_other_keys(body, {"model", "tokens"})
        self._adapter(self._model_name(body))
        tokenizer = self._model.tokenizer
        tokens = await asyncio.to_thread(self._model.check_tokens, "tokens", body.get("tokens"))
        if not all(0 <= token < tokenizer.size for token in tokens):
            raise InputError(f"tokens must be from 0 to {tokenizer.size - 1}")
        return {"prompt": await asyncio.to_thread(tokenizer.decode, tokens)}

    async def _load_adapter(self, body: Object) -> Object:
        protocol.refuse_other_keys(body, _ADAPTER_KEYS)
        name, path = get(body, "lora_name", str, ""), get(body, "lora_path", str, "")
        if not name or not path or name == self._settings.model_name:
            raise InputError("give a lora_path, and a lora_name that is not the base model's")
        await asyncio.to_thread(self._model.load_adapter, name, path)
        return await self._models({"name": name})

    async def _unload_adapter(self, body: Object) -> Object:
        protocol.refuse_other_keys(body, _ADAPTER_KEYS)
        name = get(body, "lora_name", str, "")
        self._model.engine.unload_adapter(self._adapter(name) or name)
        return {"id": name, "object": "model", "deleted": True}
