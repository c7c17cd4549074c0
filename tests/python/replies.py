"""Replies in every model's format, the tools that they call, and a way to read them."""

from vdcores.formats import ReplyParser, format_of
from vdcores.reply import Reply, ToolCall

SIGNS = ["<tool_call>", '"parameters"', "<tool_call><parameter=", "<|tool_call>", "<|channel|>"]
SIGNS += ["[TOOL_CALLS][ARGS]", "[TOOL_CALLS][CALL_ID][ARGS]", "[TOOL_CALLS]", "<|/tool|>"]
FORMATS = [*map(format_of, SIGNS)]
QWEN, LLAMA, XML, GEMMA, HARMONY, MISTRAL, MISTRAL_IDS, MISTRAL_LIST, PHI = FORMATS
OSLO, NOW = ToolCall("weather", '{"city": "Oslo"}'), ToolCall("now", "{}")
TAGGED = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TAGGED_NOW = '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
BARE = '{"name": "weather", "parameters": {"city": "Oslo"}}'
BARE_NOW = '{"name": "now", "parameters": {}}'
Q = '<|"|>'
XML_OSLO = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
XML_NOW = "<tool_call>\n<function=now>\n</function>\n</tool_call>"
GEMMA_OSLO = f"<|tool_call>call:weather{{city:{Q}Oslo{Q}}}<tool_call|>"
GEMMA_NOW = "<|tool_call>call:now{}<tool_call|>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
FINAL = "<|channel|>final<|message|>"
HARMONY_OSLO = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Oslo"}'
HARMONY_NOW = " to=functions.now<|channel|>commentary json<|message|>{}"
MISTRAL_OSLO, MISTRAL_NOW = '[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', "[TOOL_CALLS]now[ARGS]{}"
LISTED = '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "abcDEF123"}'
LISTED_NOW = ', {"name": "now", "arguments": {}}]'
PHI_CALLS = '<|tool_call|>[{"name": "weather", "arguments": {"city": "Oslo"}}' + LISTED_NOW + "<|/tool_call|>"
DIGITS = '{"sum": 1.000000000000000001}'
EVERY_TYPE = ToolCall(
    "plan",
    '{"code": "12", "days": 1.10, "fast": true, "note": null, "text": " a \\"b\\"\\n", "to": [{"x": 1}]}',
)
XML_VALUES = {"code": 12, "days": "1.10", "fast": True, "note": None, "text": ' a "b"\n', "to": '[{"x": 1}]'}
XML_PLAN = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in XML_VALUES.items())
GEMMA_PLAN = f'code:{Q}12{Q},days:1.10,fast:true,note:null,text:{Q} a "b"\n{Q},to:[{{x:1}}]'
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"type": "string", "maxLength": 6}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "now"}},
]
STEP = {
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["x"],
    "type": "object",
}
PLAN = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "days": {"enum": [1.1, 2]},
        "fast": {"type": "boolean"},
        "note": {"anyOf": [{"enum": ["a", "b c"]}, {"type": "null"}]},
        "text": {"type": "string", "minLength": 1, "maxLength": 7},
        "to": {"type": "array", "items": {"$ref": "#/$defs/step"}, "maxItems": 2},
    },
    "required": ["days", "to"],
    "$defs": {"step": STEP},
}
FUNCTIONS = {tool["function"]["name"]: tool["function"] for tool in TOOLS} | {"plan": {"parameters": PLAN}}


def parse(parts, expected):
    """The reply, once the text and the pieces have been seen to add up to it."""
    parser, reply, texts, pieces = ReplyParser(expected), Reply(), [], []
    for i, part in enumerate(parts):
        text, more, more_pieces = parser.push(part, final=i == len(parts) - 1)
        texts.append(text)
        reply.extend(more)
        pieces += more_pieces
    assert "".join(texts) == "".join(parts)
    streamed = Reply()
    for kind, text in pieces:
        if kind == "arguments":
            call = streamed.tool_calls.pop()
            streamed.tool_calls.append(ToolCall(call.name, call.arguments + text))
        else:
            streamed.extend(
                Reply(tool_calls=[ToolCall(text, "")]) if kind == "call" else Reply(**{kind: text})
            )
    if len(streamed.tool_calls) == len(reply.tool_calls):
        assert streamed == reply
    else:  # a broken call had begun
        assert streamed.tool_calls[:-1] == reply.tool_calls
    return reply
