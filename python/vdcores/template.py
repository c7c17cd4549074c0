"""Finds a checkpoint's chat template, and has it show a whole conversation."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from vdcores import sandbox
from vdcores._core import InputError
from vdcores.files import read_checkpoint_text, read_config, read_text
from vdcores.formats import format_of
from vdcores.messages import REWORDINGS, Conversation, ExactNumbers, Rewording, as_parts, read_messages
from vdcores.terminal import printable
from vdcores.tokenizer_config import TokenizerConfig
from vdcores.tools import choose_tools

Json = Mapping[str, Any]
_MARK = f"m{secrets.token_hex(8)}"  # no client can know it, and no template treats it specially
_MARKS = re.compile(rf"{_MARK}(\w+?)x")


def _mark(name: object) -> str:
    return f"{_MARK}{name}x"


@dataclass(frozen=True)
class ChatPrompt:
    text: str
    shown_tools: frozenset[str]
    continued: str  # the words that the reply goes on from, if any


class ChatTemplate:
    """The chat template of the checkpoint in `folder`, or `override`: a file, or a template's text."""

    def __init__(self, folder: Path, override: str | Path | None = None) -> None:
        config = TokenizerConfig(folder)
        self._folder = folder
        self._special_tokens = {role: token.content for role, token in config.named.items()}
        files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
        if (folder / "chat_template.jinja").exists():
            files = {"default": folder / "chat_template.jinja"} | files
        # By name: where a template is from, and its text.
        if isinstance(override, str) and re.search(r"\{[{%]", override):
            self._sources = {"default": ("chat_template", override)}
        elif override:
            self._sources = {"default": (Path(override).name, read_text(Path(override)))}
        elif files:
            self._sources = {name: (path.name, read_checkpoint_text(path)) for name, path in files.items()}
        elif "chat_template" in config.settings:
            self._sources = _listed(config.path, config.settings)
        else:  # where older checkpoints that can also see keep it
            self._sources = _listed(path := folder / "chat_template.json", read_config(path))

    def replaced_by(self, source: str) -> "ChatTemplate":
        """Another template for the same checkpoint. It is always text, so a request cannot name a file."""
        other = copy(self)
        other._sources = {"default": ("chat_template", source)}
        vars(other).pop("after_reply", None)
        return other

    def source(self, with_tools: bool = False) -> str:
        return self._chosen(with_tools)[1]

    @cached_property
    def after_reply(self) -> str:
        """What the template writes after an assistant's last words, or nothing if it cannot tell."""
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _mark(0)}]
        try:
            return self.render(turns, add_generation_prompt=False).partition(_mark(0))[2].lstrip()
        except InputError:
            return ""

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
        add_generation_prompt: bool = True,
    ) -> str:
        return self.prompt(messages, tools, variables, add_generation_prompt).text

    def prompt(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None = None,
        variables: Json | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> ChatPrompt:
        numbers = ExactNumbers()
        conversation = read_messages(messages, numbers)
        functions = choose_tools(tools, "auto", True).functions
        if clash := {"messages", "tools", "add_generation_prompt"} & (variables or {}).keys():
            raise InputError(f"chat_template_kwargs cannot set {min(clash)}")
        origin, source = self._chosen(bool(tools))
        if tools and format_of(source).needs_descriptions:
            functions = {n: {**f, "description": f.get("description") or ""} for n, f in functions.items()}
            tools = [{"type": "function", "function": function} for function in functions.values()]
        context = {"documents": None, **self._special_tokens, **(variables or {})}
        context["add_generation_prompt"] = add_generation_prompt

        def render(turns: Conversation, offered: Sequence[Json] | None) -> str:
            return sandbox.render(source, context | {"messages": turns, "tools": offered or None})

        marked_tools = [
            {"type": "function", "function": {**function, "name": _mark(f"tool{i}")}}
            for i, function in enumerate(functions.values())
        ]
        try:
            rewordings, shown = _Probe(conversation, lambda turns: render(turns, marked_tools)).fit()
            continued = conversation[-1]["content"] if continue_final_message else ""
            if continue_final_message:
                conversation[-1]["content"] += _mark("end") + " "
            text = numbers.restore(render(_reworded(conversation, rewordings), tools))
        except (sandbox.RenderError, _Dropped) as error:
            raise InputError(f"the chat template ({origin}): {printable(str(error))}") from None
        if continue_final_message:
            text, found, rest = text.rpartition(_mark("end"))
            if not found:
                raise InputError("continue_final_message: the chat template does not show the last message")
            text = text if rest.startswith(" ") else text.rstrip()  # the template trims messages
        names = (n for i, n in enumerate(functions) if (n in text if shown is None else f"tool{i}" in shown))
        return ChatPrompt(text, frozenset(names), continued)

    def _chosen(self, with_tools: bool) -> tuple[str, str]:
        name = "tool_use" if with_tools and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise InputError(f"{self._folder} has no chat template; give --chat-template")
        return self._sources[name]


def _listed(path: Path, settings: Json) -> dict[str, tuple[str, str]]:
    source = settings.get("chat_template", [])
    named = {"default": source} if isinstance(source, str) else source
    try:
        pairs = named.items() if isinstance(named, dict) else ((e["name"], e["template"]) for e in named)
        return {name: (path.name, text + "") for name, text in pairs}
    except (KeyError, TypeError):
        raise InputError(f"{path}: chat_template must be text") from None


def _reworded(conversation: Conversation, rewordings: Sequence[Rewording]) -> Conversation:
    for rewording in rewordings:
        conversation = list(rewording(conversation))
    return conversation


class _Dropped(Exception):
    pass


class _Probe:
    """Learns what a template would show, by rendering the conversation with a mark in place of each text.

    Searching the prompt for the texts themselves would miss escaped ones, and find short ones by chance.
    """

    def __init__(self, conversation: Conversation, render: Callable[[Conversation], str]) -> None:
        self._render = render
        self._turns: Conversation = []
        self._wanted: dict[str, int] = {}  # each mark, and its message
        for i, message in enumerate(conversation):
            turn = message | {"content": _mark(i) if message["content"].strip() else message["content"]}
            names = [f"{i}_{j}" for j in range(len(message.get("tool_calls", ())))]
            if names:  # many templates leave out the words beside a call, as their models were trained
                turn["tool_calls"] = [
                    call | {"function": call["function"] | {"name": _mark(name)}}
                    for call, name in zip(message["tool_calls"], names, strict=True)
                ]
            self._wanted |= dict.fromkeys(names or ([str(i)] if message["content"].strip() else []), i)
            self._turns.append(turn)

    def fit(self) -> tuple[list[Rewording], set[str] | None]:
        """The fewest rewordings under which all is shown, and the marks that then are.

        There are no marks if the template raises an error at them, which it may not at the real text.
        """
        if self._is_whole(plain := self._marks([])):
            return [], plain
        useful = [r for r in REWORDINGS if _reworded(self._turns, [r]) != self._turns]
        for needed in ([useful] if useful else []) + [[*useful, as_parts]]:
            if self._is_whole(shown := self._marks(needed)):
                return self._fewest(needed, shown)
        if plain is None:
            return [], None
        missing = next(i for mark, i in self._wanted.items() if mark not in plain)
        raise _Dropped(f"it leaves out messages[{missing}], whose role is {self._turns[missing]['role']}")

    def _fewest(
        self, needed: list[Rewording], shown: set[str] | None
    ) -> tuple[list[Rewording], set[str] | None]:
        """Drops the most drastic that can go, and starts again, since one may depend on another."""
        for rewording in reversed(needed):
            fewer = [other for other in needed if other is not rewording]
            if fewer and self._is_whole(marks := self._marks(fewer)):
                return self._fewest(fewer, marks)
        return needed, shown

    def _is_whole(self, marks: set[str] | None) -> bool:
        return marks is not None and self._wanted.keys() <= marks

    def _marks(self, rewordings: Sequence[Rewording]) -> set[str] | None:
        try:
            text = self._render(_reworded(self._turns, rewordings))
        except sandbox.LimitError:
            raise
        except sandbox.RenderError:
            return None
        prints_the_list = as_parts in rewordings and "'type': 'text'" in text
        return None if prints_the_list else set(_MARKS.findall(text))
