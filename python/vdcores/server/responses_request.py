"""Translates a request of OpenAI's Responses API into a conversation."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pydantic import Field

from vdcores._core import InputError
from vdcores.checks import Flag, Integer, Text, validate
from vdcores.protocol import (
    MAX_MESSAGES,
    SINGLE_REPLY_KEYS,
    AnyJsonFormat,
    Conversation,
    Effort,
    Entries,
    Object,
    OpenAIRequest,
    Part,
    Schema,
    SchemaFormat,
    TextFormat,
    TextOrEntries,
    TextOrObject,
    Tools,
    read_typed,
)
from vdcores.server.turns import TextPart, Turns, function_tool, named_function, texts_of
from vdcores.tools import MAX_TOOLS, TextFunction


class _RefusalPart(TextPart):
    text: Text = Field(alias="refusal")


_TEXTS = dict.fromkeys(("input_text", "output_text", "text"), TextPart) | {"refusal": _RefusalPart}
_THOUGHTS = dict.fromkeys(("reasoning_text", "summary_text"), TextPart)
_FORMATS: dict[str, type[TextFormat]] = {
    "text": TextFormat,
    "json_object": AnyJsonFormat,
    "json_schema": SchemaFormat,
}


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


class _Item(Part):
    def add_to(self, turns: Turns, where: str) -> None:
        raise NotImplementedError


class _Message(_Item):
    role: Literal["user", "assistant", "system", "developer"]
    content: TextOrEntries

    def add_to(self, turns: Turns, where: str) -> None:
        turns.say(self.role, texts_of(self.content, _TEXTS, f"{where}.content"))


class _Reasoning(_Item):
    content: Entries = Field(default=[])
    summary: Entries = Field(default=[])

    def add_to(self, turns: Turns, where: str) -> None:
        key = "content" if self.content else "summary"
        turns.think("\n".join(texts_of(getattr(self, key), _THOUGHTS, f"{where}.{key}")))


class _Call(_Item):
    call_id: Text
    name: Text
    namespace: Text | None = None


class _FunctionCall(_Call):
    arguments: Text

    def add_to(self, turns: Turns, where: str) -> None:
        turns.call(self.call_id, _full_name(self.namespace, self.name), self.arguments)


class _CustomCall(_Call):
    input: Text

    def add_to(self, turns: Turns, where: str) -> None:
        turns.call(self.call_id, _full_name(self.namespace, self.name), {"input": self.input})


class _CallOutput(_Item):
    call_id: Text
    output: TextOrEntries

    def add_to(self, turns: Turns, where: str) -> None:
        turns.result(self.call_id, texts_of(self.output, _TEXTS, f"{where}.output"))


_ITEMS: dict[str, type[_Item]] = {
    "": _Message,
    "message": _Message,
    "reasoning": _Reasoning,
    "function_call": _FunctionCall,
    "function_call_output": _CallOutput,
    "custom_tool_call": _CustomCall,
    "custom_tool_call_output": _CallOutput,
}


class _Tool(Part):
    type: Text


class _Namespace(_Tool):
    name: Text
    description: Text = ""
    tools: Tools


class _InputFormat(Schema):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] = "lark"
    definition: Text = ""


class _Function(_Tool):
    name: Text
    description: Text | None = None
    parameters: Object | None = None
    strict: Flag = False
    format: _InputFormat = _InputFormat(type="text")  # of a custom tool

    def shown_in(self, group: _Namespace | None) -> Object:
        """A custom tool takes text, which the model writes as a function's one argument."""
        name, form = _full_name(group.name if group else None, self.name), self.format
        description = self.description
        if group and group.description:
            description = f"{group.description}\n\n{description or ''}".strip()
        if self.type == "function":
            return function_tool(name, description, self.parameters, self.strict)
        text = {"type": "string"}
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        tool = function_tool(name, description, schema | {"additionalProperties": False}, True)
        if form.type == "grammar":
            text["description"] = f"Text that follows this grammar:\n{form.definition}"
            function = tool["function"] = TextFunction(tool["function"])
            function.grammar = form.model_dump()
        return tool


@dataclass(frozen=True)
class Callee:
    """What the client knows a function as."""

    name: str
    namespace: str | None
    is_custom: bool


class _NamedChoice(Part):
    name: Text
    namespace: Text | None = None


class _AllowedChoice(Part):
    mode: Literal["auto", "required"]
    tools: Tools


class _ReasoningOptions(Schema):
    ignored = frozenset({"summary", "generate_summary"})
    neutral: ClassVar[Object] = {"context": "auto", "mode": "standard"}
    effort: Effort | None = None


class _TextOptions(Schema):
    neutral: ClassVar[Object] = {"verbosity": "medium"}
    format: Object = Field(default={"type": "text"})


class ResponsesRequest(OpenAIRequest):
    sampling_keys = SINGLE_REPLY_KEYS
    ignored = OpenAIRequest.ignored - {"metadata", "store"} | {
        "client_metadata",
        "max_tool_calls",  # counts only hosted tools
        "storage_routing",
    }
    neutral: ClassVar[Object] = {"background": False, "truncation": "disabled", "context_management": []}
    input: TextOrEntries = Field(default=[])
    instructions: Text | None = None
    previous_response_id: Text | None = None
    store: Flag = True
    metadata: dict[str, Any] = Field(default={}, max_length=16)
    include: Tools = Field(default=[])
    max_output_tokens: Integer | None = None
    top_logprobs: Integer = 0
    tools: Tools = Field(default=[])
    tool_choice: TextOrObject = "auto"
    parallel_tool_calls: Flag = True
    reasoning: _ReasoningOptions = _ReasoningOptions()
    text: _TextOptions = _TextOptions()
    chat_template_kwargs: Object | None = None


class Translation:
    """A request's conversation, and what its answer needs to know of it."""

    def __init__(self, body: ResponsesRequest, owner: str, earlier_items: list[Any], may_store: bool) -> None:
        self.body = body
        self.callees: dict[str, Callee] = {}
        self._tools: list[Object] = []
        self._add_tools(body.tools, None, "tools")
        items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
        if not 0 < len(earlier_items) + len(items) <= MAX_MESSAGES:
            raise InputError(f"input must have from 1 to {MAX_MESSAGES} items, with the earlier responses'")
        turns = Turns()
        if body.instructions:
            turns.say("system", [body.instructions])
        for i, item in enumerate([*earlier_items, *items], -len(earlier_items)):
            read_typed(_ITEMS, item, f"input[{i}]").add_to(turns, f"input[{i}]")
        self.stored_items = json.dumps([*earlier_items, *items]) if body.store and may_store else None
        scored = body.top_logprobs or "message.output_text.logprobs" in body.include
        params = body.sampling_params(
            owner,
            max_tokens=body.max_output_tokens,
            logprobs=body.top_logprobs if scored else None,
            json_schema=read_typed(_FORMATS, body.text.format, "text.format").json_schema_or_none(),
        )
        options = {
            "reasoning_effort": body.reasoning.effort,
            "chat_template_kwargs": body.chat_template_kwargs,
        }
        self.conversation = Conversation(
            turns.messages, params, self._tools or None, self._choice(), body.parallel_tool_calls, options
        )

    def _add_tools(self, tools: list[Any], group: _Namespace | None, where: str) -> None:
        """The model is not shown a tool that the API's owner would run, such as web search."""
        for i, tool in enumerate(tools):
            kind = validate(_Tool, tool, f"{where}[{i}]").type
            if kind == "namespace" and group is None:
                inner = validate(_Namespace, tool, f"{where}[{i}]")
                self._add_tools(inner.tools, inner, f"{where}[{i}].tools")
            elif kind in ("function", "custom"):
                function = validate(_Function, tool, f"{where}[{i}]")
                self._tools.append(shown := function.shown_in(group))
                callee = Callee(function.name, group.name if group else None, kind == "custom")
                self.callees[shown["function"]["name"]] = callee
            if len(self._tools) > MAX_TOOLS:
                raise InputError(f"tools has more than the limit of {MAX_TOOLS} functions")

    def _choice(self) -> str | Object:
        if isinstance(given := self.body.tool_choice, str):
            return given
        if given.get("type") != "allowed_tools":
            named = read_typed({"function": _NamedChoice, "custom": _NamedChoice}, given, "tool_choice")
            return named_function(_full_name(named.namespace, named.name))
        choice = validate(_AllowedChoice, given, "tool_choice")
        allowed = []
        for i, tool in enumerate(choice.tools):
            if validate(_Tool, tool, where := f"tool_choice.tools[{i}]").type in ("function", "custom"):
                named = validate(_NamedChoice, tool, where)
                allowed.append(named_function(_full_name(named.namespace, named.name)))
        if not allowed and choice.mode == "auto":
            return "none"
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": allowed}}
