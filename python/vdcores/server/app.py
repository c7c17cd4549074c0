"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any, ClassVar, NoReturn

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from vdcores._core import DeviceError, InputError
from vdcores.checks import Flag, Text, validate
from vdcores.model import Model
from vdcores.params import SamplingParams
from vdcores.protocol import ChatPrompt, ChatRequest, CompletionRequest, Conversation, Entries, Object, Schema
from vdcores.server.access import Access
from vdcores.server.calls import Call, Endpoint, Lanes, Refusing, speaks_anthropic
from vdcores.server.completions import ChatAnswer, TextAnswer
from vdcores.server.encoding import Raw
from vdcores.server.generation import Generator, Plan
from vdcores.server.log import RequestLog
from vdcores.server.messages import MessagesAnswer
from vdcores.server.messages_request import CountRequest, MessagesRequest
from vdcores.server.metrics import Metrics
from vdcores.server.responses import ResponsesAnswer
from vdcores.server.responses_request import ResponsesRequest, Translation
from vdcores.server.settings import Settings
from vdcores.server.store import Store, Stored
from vdcores.server.transport import SMALL_BODY, Bodies, send_json
from vdcores.streams import AsyncRunner
from vdcores.terminal import notice

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's


class _NamesModel(Schema):
    ignored = ChatRequest.ignored | {"user", "safety_identifier", "prompt_cache_key"}
    model: Text = ""


class _Tokenize(_NamesModel, ChatPrompt):
    prompt: Text | None = None
    messages: Entries = []  # noqa: RUF012 (pydantic copies it)
    add_special_tokens: Flag | None = None


class _Detokenize(_NamesModel):
    tokens: list[Any]


class _NamesAdapter(Schema):
    neutral: ClassVar[Object] = {"load_inplace": False}
    lora_name: Text
    lora_path: Text = ""


def _pass_on(_: Request, error: Exception) -> NoReturn:
    raise error


class Server:
    """`app` is an ASGI application. Work that grows with a request's size leaves its event loop."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._settings = settings
        self._runner = AsyncRunner(model, self)
        self._metrics = Metrics(model.engine)
        self._lanes = Lanes()
        self._generator = Generator(self._runner, settings, self._lanes, self._metrics)
        self._store = Store(settings.max_stored_bytes, len(settings.api_keys))
        self._created = int(time.time())
        self._version = version("vdcores")
        # These take time on their first use, which should not be some request's.
        with suppress(InputError):
            _ = model.grammars
        try:
            model.template.render([{"role": "user", "content": "Hello"}])
        except InputError as error:
            notice(f"Chat requests may fail: {error}")
        access = Access(settings)
        # Refusals have the headers of CORS too, so that a page that is allowed can read them.
        cors: Object = {"allow_methods": ["*"], "allow_headers": ["*"], "allow_private_network": True}
        middleware = [
            *([Middleware(RequestLog)] if settings.log_requests else []),
            Middleware(Refusing, self._metrics, access.check_sender),
            Middleware(CORSMiddleware, settings.allowed_origins, expose_headers=["retry-after"], **cors),
            Middleware(Refusing, self._metrics),
        ]
        self.app = Starlette(
            routes=self._routes(access),
            middleware=middleware,
            exception_handlers={HTTPException: _pass_on},
            lifespan=self._lifespan,
        )

    def _routes(self, access: Access) -> list[Route]:
        keyed: list[tuple[str, str, Callable[[Call], Awaitable[Object | None]]]] = [
            ("POST", "/v1/chat/completions", self._chat),
            ("POST", "/v1/completions", self._completions),
            ("POST", "/v1/responses", self._responses),
            ("POST", "/v1/responses/input_tokens", self._count_input),
            ("GET", "/v1/responses/{id}", self._stored_response),
            ("DELETE", "/v1/responses/{id}", self._delete_response),
            ("POST", "/v1/messages", self._messages),
            ("POST", "/v1/messages/count_tokens", self._count_messages),
            ("GET", "/v1/models", self._models),
            ("GET", "/v1/models/{name:path}", self._models),
            ("POST", "/tokenize", self._tokenize),
            ("POST", "/detokenize", self._detokenize),
        ]
        if self._settings.lora_routes:
            keyed.append(("POST", "/v1/load_lora_adapter", self._load_adapter))
            keyed.append(("POST", "/v1/unload_lora_adapter", self._unload_adapter))
        shared = (access, Bodies(self._settings.max_body_bytes), self._lanes)
        return [
            Route("/health", self._health),
            Route("/metrics", self._prometheus),
            Route("/version", self._tell_version),
            *(Route(path, Endpoint(handler, *shared), methods=[method]) for method, path, handler in keyed),
        ]

    @asynccontextmanager
    async def _lifespan(self, _: Starlette) -> AsyncIterator[None]:
        yield
        self.close()

    def close(self) -> None:
        """Ends the running requests with an error."""
        self._runner.close()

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
        return JSONResponse({"status": "ok", "device": self._model.info.device})

    async def _prometheus(self, _: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _tell_version(self, _: Request) -> Response:
        return JSONResponse({"version": self._version})

    async def _models(self, call: Call) -> Object:
        anthropic = speaks_anthropic(call.request.scope)
        if "name" in call.request.path_params:
            return self._card(call.request.path_params["name"], anthropic)
        names = [self._settings.model_name, *self._settings.other_names, *self._model.engine.adapters()]
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]} if anthropic else {}
        return {"object": "list", "data": [self._card(name, anthropic) for name in names], **page}

    def _card(self, name: str, anthropic: bool = False) -> Object:
        parent = self._settings.model_name if self._generator.adapter(name) else None
        card: Object = {"id": name, "parent": parent, "max_model_len": self._model.info.max_model_len}
        if not anthropic:
            return card | {"object": "model", "created": self._created, "owned_by": "vdcores"}
        created = datetime.fromtimestamp(self._created, UTC).isoformat()
        return card | {"type": "model", "display_name": name, "created_at": created, "lifecycle": "active"}

    async def _chat(self, call: Call) -> None:
        def read() -> Plan:
            body = validate(ChatRequest, call.body)
            return body, body.translate(call.owner), partial(ChatAnswer, body)

        await self._generator.answer(call, read)

    async def _completions(self, call: Call) -> None:
        def read() -> Plan:
            body = validate(CompletionRequest, {"max_tokens": _DEFAULT_COMPLETION_TOKENS} | call.body)
            return body, body.translate(call.owner), partial(TextAnswer, body)

        await self._generator.answer(call, read)

    async def _messages(self, call: Call) -> None:
        def read() -> Plan:
            body = validate(MessagesRequest, call.body)
            return body, body.translate(call.owner), MessagesAnswer

        await self._generator.answer(call, read)

    async def _count_messages(self, call: Call) -> Object:
        def count() -> int:
            body = validate(CountRequest, call.body)
            self._generator.adapter(body.model)
            return len(body.translate(call.owner).tokens(self._model))

        return {"input_tokens": await self._lanes.run(call.is_large, count)}

    async def _responses(self, call: Call) -> None:
        translate, keep = self._translator(call, self._store.is_on), partial(self._store.put, call.owner)

        def read() -> Plan:
            request = translate()
            return request.body, request.conversation, partial(ResponsesAnswer, request, keep)

        await self._generator.answer(call, read)

    async def _count_input(self, call: Call) -> Object:
        translate = self._translator(call, False)

        def count() -> int:
            request = translate()
            self._generator.adapter(request.body.model)
            return len(request.conversation.tokens(self._model))

        return {
            "object": "response.input_tokens",
            "input_tokens": await self._lanes.run(call.is_large, count),
        }

    def _translator(self, call: Call, may_store: bool) -> Callable[[], Translation]:
        """Looks up the earlier response now, since only the event loop may use the store."""
        key = "previous_response_id"
        previous = Stored("[]", '{"output": []}')
        if key in call.body:
            previous = self._store.get(call.owner, validate(Text, call.body[key], key), key)
            call.is_large |= previous.size > SMALL_BODY

        def translate() -> Translation:
            earlier = json.loads(previous.items) + json.loads(previous.response)["output"]
            return Translation(validate(ResponsesRequest, call.body), call.owner, earlier, may_store)

        return translate

    async def _stored_response(self, call: Call) -> None:
        if call.request.query_params.get("stream") == "true":
            raise InputError("stream is not supported for a stored response")
        await send_json(call.send, Raw(self._store.get(call.owner, call.request.path_params["id"]).response))

    async def _delete_response(self, call: Call) -> Object:
        self._store.delete(call.owner, identity := call.request.path_params["id"])
        return {"id": identity, "object": "response", "deleted": True}

    async def _tokenize(self, call: Call) -> Object:
        def encode() -> list[int]:
            body = validate(_Tokenize, call.body)
            self._generator.adapter(body.model)
            if (body.prompt is None) == ("messages" not in call.body):
                raise InputError("give a prompt or messages, but not both")
            if body.prompt is not None:
                return self._model.encode(body.prompt, body.add_special_tokens is not False)
            chat = Conversation(body.messages, tools=body.tools, template_options=body.template_options())
            tokens = chat.tokens(self._model)
            if not body.add_special_tokens:
                return tokens
            plain, framed = self._model.encode("a", False), self._model.encode("a")
            at = framed.index(plain[0])
            return framed[:at] + tokens + framed[at + len(plain) :]

        tokens = await self._lanes.run(call.is_large, encode)
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._model.info.max_model_len}

    async def _detokenize(self, call: Call) -> Object:
        def decode() -> str:
            body, tokenizer = validate(_Detokenize, call.body), self._model.tokenizer
            self._generator.adapter(body.model)
            tokens = self._model.check_tokens("tokens", body.tokens)
            if not all(0 <= token < tokenizer.size for token in tokens):
                raise InputError(f"tokens must be from 0 to {tokenizer.size - 1}")
            return tokenizer.decode(tokens)

        return {"prompt": await self._lanes.run(call.is_large, decode)}

    async def _load_adapter(self, call: Call) -> Object:
        body = validate(_NamesAdapter, call.body)
        if not body.lora_path or body.lora_name in (
            "",
            self._settings.model_name,
            *self._settings.other_names,
        ):
            raise InputError("give a lora_path, and a lora_name that is not the base model's")
        await asyncio.to_thread(self._model.load_adapter, body.lora_name, body.lora_path)
        return self._card(body.lora_name)

    async def _unload_adapter(self, call: Call) -> Object:
        name = validate(_NamesAdapter, call.body).lora_name
        self._model.engine.unload_adapter(self._generator.adapter(name) or name)
        return {"id": name, "object": "model", "deleted": True}
