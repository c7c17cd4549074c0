"""Translates a request of Anthropic's Messages API into a conversation."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from vdcores._core import InputError
from vdcores.checks import Flag, Integer, Text, integer, validate
from vdcores.model import Model, Request
from vdcores.protocol import (
    SINGLE_REPLY_KEYS,
    Conversation,
    Effort,
    Entries,
    Generate,
    Object,
    Part,
    Schema,
    SchemaFormat,
    TextOrEntries,
    Tools,
    read_typed,
)
from vdcores.server.turns import TextPart, Turns, function_tool, named_function, texts_of

_TEXTS = {"text": TextPart}
_HOSTED_TOOLS = ("web_search_", "web_fetch_", "code_execution_", "tool_search_", "advisor_")
# Claude Code's first system block is no prompt, and differs each time, which would defeat the prefix cache.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class _Thinking(Part):
    thinking: Text = ""  # a redacted block has none


class _ToolUse(Part):
    id: Text
    name: Text
    input: Object


class _ToolReference(TextPart):
    text: Text = Field(alias="tool_name")


class _ToolResult(Part):
    tool_use_id: Text
    content: TextOrEntries = ""
    is_error: Flag = False

    def lines(self, where: str, found_tools: set[str]) -> Iterator[str]:
        if self.is_error:
            yield "Error:"
        for i, given in enumerate(_blocks_of(self.content)):
            part = read_typed(_TEXTS | {"tool_reference": _ToolReference}, given, f"{where}[{i}]")
            if is_reference := isinstance(part, _ToolReference):
                found_tools.add(part.text)
            yield f"The tool {part.text} can now be called." if is_reference else part.text


def _blocks_of(content: str | list[Any]) -> list[Any]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


_BLOCKS: dict[str, dict[str, type[Part]]] = {
    "system": {"text": TextPart},
    "user": {"text": TextPart, "tool_result": _ToolResult},
    "assistant": {
        "text": TextPart,
        "thinking": _Thinking,
        "redacted_thinking": _Thinking,
        "tool_use": _ToolUse,
    },
}


class _TurnOptions(Schema):
    effort: Effort | None = None


class _Message(Part):
    role: Literal["user", "assistant", "system"]
    content: TextOrEntries = Field(default=[])
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: _TurnOptions = _TurnOptions()

    def add_to(self, turns: Turns, where: str, found_tools: set[str]) -> None:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise InputError(f"{where} is required")
        texts = []
        for i, given in enumerate(blocks := _blocks_of(self.content)):
            match block := read_typed(_BLOCKS[self.role], given, f"{where}[{i}]"):
                case TextPart():
                    texts.append(block.text)
                case _Thinking():
                    turns.think(block.thinking)
                case _ToolUse():
                    turns.call(block.id, block.name, block.input)
                case _ToolResult():
                    turns.result(block.tool_use_id, [*block.lines(f"{where}[{i}].content", found_tools)])
        if texts or not (blocks or self.role == "system"):  # after the results, which must follow their calls
            turns.say(self.role, texts)


class _Tool(Part):
    type: Text = "custom"


class _Function(Part):
    name: Text
    description: Text | None = None
    input_schema: Object
    strict: Flag = False
    defer_loading: Flag = False
    input_examples: list[Any] | None = None


class _ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"]
    name: Text = ""
    disable_parallel_tool_use: Flag = False


class _ThinkingOptions(Schema):
    ignored = frozenset({"display", "block_binding"})
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, integer(0)] | None = None


class _OutputOptions(_TurnOptions):
    format: Object | None = None


class _KeepThinking(Schema):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"]


class _ContextOptions(Schema):
    edits: list[_KeepThinking] = Field(default=[], max_length=8)


class _Metadata(Part):
    user_id: Text = ""


class _Conversation(Conversation):
    def prepare(self, model: Model, adapter: str | None) -> list[Request]:
        """In this API, `max_tokens` may go beyond the context, which then ends the reply."""
        (request,) = super().prepare(model, adapter)
        length, info = len(request.prompt_token_ids), model.info
        room = min(info.max_model_len, info.kv_cache_tokens) - length
        if room <= 0:  # with sliding windows, a sequence may be longer than the pool
            room = max(1, info.max_model_len - length)
        if (request.params.max_tokens or 0) <= room:
            return [request]
        options = {**request.engine_options, "max_tokens": room}
        return [replace(request, params=replace(request.params, max_tokens=None), engine_options=options)]


class CountRequest(Generate):
    sampling_keys = SINGLE_REPLY_KEYS
    ignored = frozenset({"cache_control", "service_tier", "speed", "inference_geo", "diagnostics"})
    neutral: ClassVar[Object] = {"mcp_servers": []}
    messages: Entries
    system: TextOrEntries = Field(default=[])
    tools: Tools = Field(default=[])
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    thinking: _ThinkingOptions = _ThinkingOptions(type="disabled")
    output_config: _OutputOptions = _OutputOptions()
    output_format: Object | None = None
    context_management: _ContextOptions = _ContextOptions()
    metadata: _Metadata = _Metadata()
    max_tokens: Integer | None = None
    stop_sequences: list[Any] | None = None
    chat_template_kwargs: Object = Field(default={})

    def audience(self) -> list[str]:
        return [self.metadata.user_id, ""]

    def translate(self, owner: str) -> Conversation:
        if not self.messages:
            raise InputError("messages must be a list of at least one message")
        turns = Turns(joins_users=True)
        system = texts_of(self.system, _TEXTS, "system")
        if system := [text for text in system if text and not text.startswith(_BILLING_BLOCK)]:
            turns.say("system", system)
        messages = [validate(_Message, message, f"messages[{i}]") for i, message in enumerate(self.messages)]
        last_user = max((i for i, message in enumerate(messages) if message.role == "user"), default=0)
        effort, found_tools = self.output_config.effort, {self.tool_choice.name}
        for i, message in enumerate(messages):
            effort = message.output_config.effort or effort
            if message.clear_at == "never" or i >= last_user:
                message.add_to(turns, f"messages[{i}].content", found_tools)
        schema = None
        if form := self.output_config.format or self.output_format:
            schema = read_typed({"json_schema": SchemaFormat}, form, "output_config.format").definition
        is_barred = self.thinking.type == "disabled" and "thinking" in self.model_fields_set
        budget = 0 if is_barred else self.thinking.budget_tokens  # not every template can turn thinking off
        params = self.sampling_params(
            owner, stop=self.stop_sequences, json_schema=schema, thinking_token_budget=budget
        )
        variables: Object = {"enable_thinking": self.thinking.type != "disabled"}
        if effort not in (None, "high"):  # the API's default, which not all templates take
            variables["reasoning_effort"] = effort
        options: Object = {"chat_template_kwargs": variables | self.chat_template_kwargs}
        if turns.messages and turns.messages[-1]["role"] == "assistant":  # the start of the reply
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        choices: Object = {"any": "required", "tool": named_function(self.tool_choice.name)}
        choice = choices.get(self.tool_choice.type, self.tool_choice.type)
        parallel = not self.tool_choice.disable_parallel_tool_use
        tools = self._functions(found_tools) or None
        return _Conversation(turns.messages, params, tools, choice, parallel, options)

    def _functions(self, found: set[str]) -> list[Object]:
        """A deferred tool waits until a search has found it, unless that search is a hosted one."""
        kinds = [validate(_Tool, tool, f"tools[{i}]").type for i, tool in enumerate(self.tools)]
        defers, functions = not any(kind.startswith("tool_search_") for kind in kinds), []
        for i, tool in enumerate(self.tools):
            if not kinds[i].startswith(_HOSTED_TOOLS):
                function = read_typed({"": _Function, "custom": _Function}, tool, f"tools[{i}]")
                if defers and function.defer_loading and function.name not in found:
                    continue
                examples = {"examples": function.input_examples} if function.input_examples else {}
                schema = function.input_schema | examples
                functions.append(function_tool(function.name, function.description, schema, function.strict))
        return functions


class MessagesRequest(CountRequest):
    max_tokens: Integer
