"""What a family of models has to say about how it writes thinking and calls."""

from typing import TYPE_CHECKING

from vdcores.formats.reader import Reader, Step
from vdcores.formats.rules import Rules, json_rule, text_without
from vdcores.formats.schemas import Schema

if TYPE_CHECKING:
    from vdcores.formats import ReplyFormat


class ToolFormat:
    """By default a reply is optional thinking between two tags, and then content and calls."""

    think_open, think_close = "<think>", "</think>"
    openers: tuple[str, ...] = ("<tool_call>",)  # what a call starts with
    # Some checkpoints mark these as special, but a reply cannot be parsed without them.
    tags: tuple[str, ...] = ("<think>", "</think>", "<tool_call>", "</tool_call>")
    ends: tuple[str, ...] = ()  # tags that end a reply, which a checkpoint's list may lack
    separator = "\n"  # between calls
    needs_descriptions = False  # the template fails at a tool that has none

    def read_calls(self, reader: Reader) -> Step[None]:
        """Reads from an opener to the end of its call."""
        raise NotImplementedError

    def call_rule(self, rules: Rules, name: str, arguments: str) -> str:
        raise NotImplementedError

    def arguments_rule(self, rules: Rules, schema: Schema) -> str:
        return rules.rule(json_rule(schema))

    def read_reply(self, reader: Reader, expected: "ReplyFormat") -> Step[None]:
        opened = expected.may_think and (yield from reader.accept(self.think_open))
        if opened or expected.starts_thinking:
            if not expected.continues:
                yield from reader.skip_line_ends()
            if not (yield from reader.prose("reasoning", (self.think_close,))):
                return
            reader.drop_space()
            reader.take(len(self.think_close))
            yield from reader.skip_line_ends()
        openers = self.openers if reader.functions else ()
        if expected.constrained and not (yield from reader.peek(*openers)):
            openers = ()  # an answer in JSON may hold anything
        while (yield from reader.prose("content", openers)):
            if (yield from reader.calls(self.read_calls(reader))):
                yield from reader.skip(self.separator.strip())
                yield from reader.skip_line_ends()
            elif expected.constrained:
                openers = ()

    def reply_rule(self, rules: Rules, expected: "ReplyFormat", answer: str, calls: str, forced: bool) -> str:
        """`answer` is the rule of the content, if that is constrained, and `calls` that of any calls."""
        words = rules.terminal(text_without(self.think_close))
        thought = rf"{words} {rules.literal(self.think_close)} /\n{{1,2}}/?"
        start = f"({rules.literal(self.think_open)} {thought})?" if expected.may_think else ""
        start = thought if expected.starts_thinking else start
        if forced:
            return f"{start} {calls}"
        if answer:
            return f"{start} ({answer} | {calls})" if calls else f"{start} {answer}"
        return f"{start} ({self.free_rule(rules, calls)})"

    def free_rule(self, rules: Rules, calls: str) -> str:
        """Any text that is not a call, and then any calls."""
        (opener,) = self.openers
        text = rules.terminal(text_without(opener))
        return f"{text} {calls}?" if calls else text

    def calls_rule(self, rules: Rules, call: str, parallel: bool) -> str:
        return f"{call} ({rules.literal(self.separator)} {call})*" if parallel else call
