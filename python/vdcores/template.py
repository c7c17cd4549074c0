"""Finds a checkpoint's chat template, and has it show a whole conversation."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from vdcores import sandbox
from vdcores._core import InputError, format_of, write_prompt
from vdcores.files import read_checkpoint_text, read_config, read_text
from vdcores.messages import ExactNumbers, read_messages
from vdcores.terminal import printable
from vdcores.tokenizer_config import TokenizerConfig
from vdcores.tools import choose_tools

Json = Mapping[str, Any]
_LAST_WORDS = "QuiteTheLastWords"
_EFFORTS = ("max", "xhigh", "high", "medium", "low", "minimal", "none")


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
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _LAST_WORDS}]
        try:
            return self.render(turns, add_generation_prompt=False).partition(_LAST_WORDS)[2].lstrip()
        except InputError:
            return ""

    def nearest_effort(self, effort: str) -> str:
        """Some models know only a few levels of effort. Most of their templates raise an error at others."""
        known = format_of(self.source()).efforts
        if effort in _EFFORTS and (known or "raise_exception" in self.source()):
            for level in sorted(
                known or _EFFORTS, key=lambda e: abs(_EFFORTS.index(e) - _EFFORTS.index(effort))
            ):
                with suppress(InputError):
                    self.render([{"role": "user", "content": "Hello"}], None, {"reasoning_effort": level})
                    return level
        return effort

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
        choose_tools(tools, "auto", True)  # checks them
        if clash := {"messages", "tools", "add_generation_prompt"} & (variables or {}).keys():
            raise InputError(f"chat_template_kwargs cannot set {min(clash)}")
        origin, source = self._chosen(bool(tools))
        context = {"documents": None, **self._special_tokens, **(variables or {})}
        render = partial(sandbox.render, source, context | {"add_generation_prompt": add_generation_prompt})
        try:
            text, failed, shown = write_prompt(source, conversation, tools, continue_final_message, render)
        except sandbox.LimitError as error:
            text, failed = str(error), True
        if failed:
            raise InputError(f"the chat template ({origin}): {printable(text)}")
        continued = conversation[-1]["content"] if continue_final_message else ""
        return ChatPrompt(numbers.restore(text), frozenset(shown), continued)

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
