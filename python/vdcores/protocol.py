"""Reads requests with OpenAI's keys, for the server and for `generate --requests`."""

import hashlib
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, TypeAdapter, model_validator

from vdcores._core import InputError
from vdcores.checks import Flag, Integer, Text, at_most, checked_as, validate
from vdcores.model import Model, Request
from vdcores.params import MAX_CHOICES, SamplingParams, is_list_of
from vdcores.tools import MAX_TOOLS

MAX_MESSAGES = 20_000
Object = dict[str, Any]
Entries = Annotated[list[Any], at_most(MAX_MESSAGES)]
Tools = Annotated[list[Any], at_most(MAX_TOOLS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
T = TypeVar("T")

_SAMPLING_KEYS = frozenset(option.name for option in fields(SamplingParams))
_SAMPLING_KEYS -= {"json_schema", "logprobs", "cache_salt"}
SINGLE_REPLY_KEYS = _SAMPLING_KEYS - {"n", "prompt_logprobs"}


def _either(words: str, kinds: Mapping[type, Any]) -> Any:
    """Chooses by the value's type, where a union would report a fault for each of its members."""
    adapters = {python_type: TypeAdapter(kind) for python_type, kind in kinds.items()}

    def check(value: object) -> object:
        if type(value) not in adapters:
            raise ValueError(f"must be {words}, not {reprlib.repr(value):.40}")
        return adapters[type(value)].validate_python(value)

    return checked_as(Annotated[Any, PlainValidator(check)])


TextOrEntries = Annotated[str | list[Any], _either("a string or a list", {str: Text, list: Entries})]
TextOrObject = Annotated[str | Object, _either("a string or an object", {str: Text, dict: Object})]
_Prompt = Annotated[str | list[Any], _either("a string or a list", {str: Text, list: Any})]
_FlagOrCount = Annotated[
    int, _either("true, false or an integer", {bool: Flag, int: Integer, float: Integer})
]


class Schema(BaseModel):
    """An object of a request. A null means absent, and a key that it does not know is refused."""

    model_config = ConfigDict(extra="forbid")
    ignored: ClassVar[frozenset[str]] = frozenset()  # keys that cannot change the answer
    neutral: ClassVar[Object] = {}  # keys that would, at any other value

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_keys(cls, members: Any) -> Any:
        if not isinstance(members, dict):
            return members
        kept, known = {}, cls.known_keys()
        for key, value in members.items():
            if value is None or key in cls.ignored or (key in cls.neutral and value == cls.neutral[key]):
                continue
            kept[key] = value
            if key not in known and cls.model_config["extra"] == "forbid":
                return kept | {k: members[k] for k in known if members.get(k) is not None}  # one is enough
        return kept

    @classmethod
    def known_keys(cls) -> set[str]:
        return {info.alias or name for name, info in cls.model_fields.items()}


class Part(Schema):
    """An object in a conversation. Clients send back what they got, with keys of their own."""

    model_config = ConfigDict(extra="ignore")


class _Typed(Part):
    type: Text = ""


def read_typed(kinds: Mapping[str, type[T]], value: object, where: str) -> T:
    """Reads an object as the kind that its `type` names. The kind "" is for one that has no `type`."""
    if (name := validate(_Typed, value, where).type) not in kinds:
        known = ", ".join(filter(None, kinds))
        raise InputError(f"{where}.type is not supported: {name!r:.40} is not one of {known}")
    result: T = validate(kinds[name], value, where)
    return result


@dataclass
class Conversation:
    """What each of the chat APIs is translated into. Messages and tools have Chat Completions' form."""

    messages: list[Any]
    params: SamplingParams = field(default_factory=SamplingParams)
    tools: list[Any] | None = None
    tool_choice: str | Object = "auto"
    parallel_tool_calls: bool = True
    template_options: Object = field(default_factory=dict)  # keywords of `Model.chat_prompt`

    def prepare(self, model: Model, adapter: str | None) -> list[Request]:
        choice: Object = {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}
        options = choice | self.template_options
        return [model.prepare_chat(self.messages, self.params, adapter, tools=self.tools, **options)]

    def tokens(self, model: Model) -> list[int]:
        return model.chat_prompt(self.messages, tools=self.tools, **self.template_options)

    @property
    def has_grammar(self) -> bool:
        return bool(self.tools) or self.params.constraint is not None


@dataclass
class Prompts:
    """Texts or token ids to continue."""

    prompts: list[Any]
    params: SamplingParams
    add_special_tokens: bool

    def prepare(self, model: Model, adapter: str | None) -> list[Request]:
        return [
            model.prepare(prompt, self.params, adapter, self.add_special_tokens) for prompt in self.prompts
        ]

    @property
    def has_grammar(self) -> bool:
        return self.params.constraint is not None


class Generate(Schema):
    """What the requests of all the APIs share. `SamplingParams` checks the keys that are its own."""

    sampling_keys: ClassVar[frozenset[str]] = _SAMPLING_KEYS
    model: Text = ""
    stream: Flag = False
    cache_salt: Text = ""
    sampling: Object = Field(default={}, alias="\0sampling")  # gathered below, under a key that no client has

    @model_validator(mode="before")
    @classmethod
    def _gather_sampling_keys(cls, members: Any) -> Any:
        if not isinstance(members, dict):
            return members
        others = members.copy()
        given = {key: others[key] for key in cls.sampling_keys if others.get(key) is not None}
        for key in given.keys() - cls.model_fields.keys():
            del others[key]
        return others | {"\0sampling": given}

    def audience(self) -> list[str]:
        """Names the end user, or those who share prompts on purpose."""
        raise NotImplementedError

    def sampling_params(self, owner: str, **options: Any) -> SamplingParams:
        """`owner` stands for the client's API key. An option that is None is absent."""
        scope = json.dumps([owner, self.cache_salt, self.audience()])
        given = self.sampling | {key: value for key, value in options.items() if value is not None}
        return SamplingParams(**given, cache_salt=hashlib.sha256(scope.encode()).hexdigest())


class StreamOptions(Schema):
    ignored = frozenset({"include_obfuscation", "continuous_usage_stats"})
    include_usage: Flag = False


class OpenAIRequest(Generate):
    ignored = frozenset({"metadata", "store", "service_tier", "prediction", "request_id"})
    ignored |= {"prompt_cache_retention", "prompt_cache_options"}
    user: Text = ""
    safety_identifier: Text = ""
    prompt_cache_key: Text = ""
    stream_options: StreamOptions = StreamOptions()

    def audience(self) -> list[str]:
        return [self.prompt_cache_key] if self.prompt_cache_key else [self.user, self.safety_identifier]


class TextFormat(Part):
    def json_schema_or_none(self) -> Object | None:
        return None


class AnyJsonFormat(TextFormat):
    def json_schema_or_none(self) -> Object | None:
        return {"type": "object"}


class SchemaFormat(TextFormat):
    definition: Object = Field(alias="schema")

    def json_schema_or_none(self) -> Object | None:
        return self.definition


class _NestedSchemaFormat(TextFormat):
    json_schema: SchemaFormat

    def json_schema_or_none(self) -> Object | None:
        return self.json_schema.definition


_FORMATS: dict[str, type[TextFormat]] = {
    "text": TextFormat,
    "json_object": AnyJsonFormat,
    "json_schema": _NestedSchemaFormat,
}


class ChoicesRequest(OpenAIRequest):
    """What completions and chat completions share."""

    neutral: ClassVar[Object] = {
        "best_of": 1,
        "suffix": "",
        "modalities": ["text"],
        "verbosity": "medium",
        "use_beam_search": False,
        "length_penalty": 1,
        "early_stopping": False,
        "functions": [],
        "function_call": "none",
        "documents": [],
        "return_tokens_as_token_ids": False,
        "spaces_between_special_tokens": True,
        "add_generation_prompt": True,
        "continue_final_message": False,
    }
    max_completion_tokens: Integer | None = None
    logprobs: _FlagOrCount = False
    top_logprobs: Integer | None = None
    response_format: Object = Field(default={"type": "text"})
    return_token_ids: Flag = False

    def choice_params(self, owner: str, **options: Any) -> SamplingParams:
        if (
            self.logprobs is not True
            and self.top_logprobs is not None
            and (self.logprobs or self.top_logprobs)
        ):
            raise InputError("top_logprobs needs logprobs to be true")
        if self.logprobs is not False:
            options["logprobs"] = (self.top_logprobs or 0) if self.logprobs is True else self.logprobs
        schema = read_typed(_FORMATS, self.response_format, "response_format").json_schema_or_none()
        return self.sampling_params(
            owner, max_tokens=self.max_completion_tokens, json_schema=schema, **options
        )


class ChatPrompt(Schema):
    """The keys that decide a chat's prompt."""

    messages: Entries
    tools: Tools | None = None
    chat_template_kwargs: Object | None = None
    reasoning_effort: Effort | None = None
    add_generation_prompt: Flag | None = None
    continue_final_message: Flag = False

    def template_options(self) -> Object:
        opens_turn = self.add_generation_prompt
        return {
            "chat_template_kwargs": self.chat_template_kwargs,
            "reasoning_effort": self.reasoning_effort,
            "add_generation_prompt": not self.continue_final_message if opens_turn is None else opens_turn,
            "continue_final_message": self.continue_final_message,
        }


class ChatRequest(ChoicesRequest, ChatPrompt):
    neutral: ClassVar[Object] = {
        key: value for key, value in ChoicesRequest.neutral.items() if key not in ChatPrompt.model_fields
    } | {"echo": False, "add_special_tokens": False, "include_reasoning": True}
    tool_choice: TextOrObject = "auto"
    parallel_tool_calls: Flag = True

    def translate(self, owner: str = "") -> Conversation:
        choice = (self.tool_choice, self.parallel_tool_calls)
        return Conversation(
            self.messages, self.choice_params(owner), self.tools, *choice, self.template_options()
        )


class CompletionRequest(ChoicesRequest):
    prompt: _Prompt  # text, token ids, or a list of either
    echo: Flag = False
    add_special_tokens: Flag = True

    def prompts(self) -> list[Any]:
        return list(self.prompt) if is_list_of(self.prompt, str, list) else [self.prompt]

    def translate(self, owner: str = "") -> Prompts:
        params = self.choice_params(owner)
        if self.echo and params.logprobs is not None:
            params.prompt_logprobs = max(params.logprobs, params.prompt_logprobs or 0)
        if len(prompts := self.prompts()) * params.n > MAX_CHOICES:
            raise InputError(f"the number of prompts times n must be at most {MAX_CHOICES}")
        return Prompts(prompts, params, self.add_special_tokens)
