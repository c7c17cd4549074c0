"""Turns a prompt or a conversation, and its options, into a request for the engine."""

import random
from collections.abc import Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypedDict, Unpack

from vdcores._core import InputError, ModelInfo, TokenList
from vdcores.assembler import TextPlan
from vdcores.checks import Flag, Text, check_token_ids, checked_as
from vdcores.files import without_nulls
from vdcores.formats import ReplyFormat, format_of
from vdcores.generation_config import GenerationConfig
from vdcores.options import check_options
from vdcores.params import SamplingParams
from vdcores.template import ChatPrompt, ChatTemplate, Json
from vdcores.tokenizer import Tokenizer
from vdcores.tools import ToolChoice, choose_tools

if TYPE_CHECKING:
    from vdcores.grammar import Grammar, GrammarCompiler

Prompt = str | Sequence[int]
_AS_GIVEN = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "ignore_eos",
    "cache_salt",
    "priority",
)


class ChatOptions(TypedDict, total=False):
    """What a conversation takes besides its messages, as in the server."""

    tools: Annotated[Sequence[Json] | None, checked_as(Any)]
    tool_choice: Annotated[str | Json | None, checked_as(Any)]
    parallel_tool_calls: Flag | None
    chat_template: Text | None
    chat_template_kwargs: Annotated[Json | None, checked_as(dict[str, Any])]
    add_generation_prompt: Flag | None
    continue_final_message: Flag | None
    reasoning_effort: Text | None


@dataclass(frozen=True)
class Request:
    """A request whose slow work (template, tokenizer, grammar) is done."""

    prompt_token_ids: list[int]
    params: SamplingParams
    adapter: str | None
    plan: TextPlan
    engine_options: Mapping[str, Any]
    grammar: "Grammar | None" = None
    prompt: str | None = None

    def options_of(self, choice: int) -> dict[str, Any]:
        """The keywords of `Engine.add` for one of the `n` choices."""
        mask = self.plan.within_budget(self.grammar.mask() if self.grammar else None)
        options = {**self.engine_options, "token_mask": mask}
        if self.params.seed is not None:  # a wide stride keeps choices apart from nearby seeds
            options["seed"] = (self.params.seed + choice * 0x9E3779B97F4A7C15) % 2**64
        return options | {"prompt_logprobs": None if choice else self.params.prompt_logprobs}


class Preparer:
    """The part of a model that handles text. It may be used on any thread."""

    info: ModelInfo

    def __init__(
        self,
        folder: Path,
        generation: GenerationConfig,
        chat_template: str | None,
        template_variables: Json,
        seed: int | None,
    ) -> None:
        """`folder` holds the tokenizer and the templates."""
        path = folder / "tokenizer.json"
        self.text_folder = folder
        self.optional_tokenizer = Tokenizer(path) if path.exists() else None
        self.template = ChatTemplate(folder, chat_template)
        self.generation = generation
        self._template_variables = template_variables
        self._seeds = None if seed is None else random.Random(seed)

    @property
    def has_tokenizer(self) -> bool:
        return self.optional_tokenizer is not None

    @property
    def tokenizer(self) -> Tokenizer:
        if self.optional_tokenizer is None:
            raise InputError(f"{self.text_folder} has no tokenizer.json, so it takes only token ids")
        return self.optional_tokenizer

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from vdcores.grammar import GrammarCompiler  # takes a second on a large vocabulary

        return GrammarCompiler(self.tokenizer, self.info.vocab_size, self._end_tokens(self.template))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.tokenizer.refuse_huge(text, self.info.max_model_len)
        return self.tokenizer.encode(text, add_special_tokens)

    def check_tokens(self, name: str, tokens: object) -> list[int]:
        if isinstance(tokens, Sized) and len(tokens) > (limit := self.info.max_model_len):
            raise InputError(f"{name} is too long: {len(tokens)} tokens, and max_model_len is {limit}")
        return check_token_ids(name, tokens)

    def prepare(
        self, prompt: Prompt, params: SamplingParams, adapter: str | None, add_special_tokens: bool = True
    ) -> Request:
        if isinstance(prompt, str) and not prompt:  # the engine would see a BOS token
            raise InputError("the prompt is empty")
        return self._request(prompt, add_special_tokens, params, adapter, None, None, ToolChoice())

    def chat_prompt(self, messages: Sequence[Json], **options: Unpack[ChatOptions]) -> list[int]:
        """The tokens that a conversation becomes."""
        _, prompt = self._render(messages, check_options(options, ChatOptions))
        return self.encode(prompt.text, add_special_tokens=False)  # the template writes them

    def prepare_chat(
        self,
        messages: Sequence[Json],
        params: SamplingParams,
        adapter: str | None,
        **options: Unpack[ChatOptions],
    ) -> Request:
        given = check_options(options, ChatOptions)
        tools = given.get("tools")
        choice = choose_tools(tools, given.get("tool_choice", "auto"), given.get("parallel_tool_calls", True))
        template, prompt = self._render(messages, given)
        choice = choice.within(prompt.shown_tools)
        form = format_of(source := template.source(bool(tools)))
        if given.get("reasoning_effort") == "none":  # not every template can turn thinking off
            params = replace(self.generation.with_defaults(params), thinking_token_budget=0)
        thinks = form.always_may_think or any(form.think_close in s for s in (self.tokenizer.added, source))
        if continues := given.get("continue_final_message", False):
            may_think = False
            words = prompt.continued
            is_open = words.rfind(form.think_open) > words.rfind(form.think_close)
        else:
            ending = prompt.text[-64:].rstrip()
            may_think, is_open = not ending.endswith(form.think_close), ending.endswith(form.think_open)
        expected = ReplyFormat(
            thinks and may_think, thinks and is_open, form, choice.functions, continues=continues
        )
        return self._request(prompt.text, False, params, adapter, template, expected, choice)

    def _render(self, messages: Sequence[Json], given: Json) -> tuple[ChatTemplate, ChatPrompt]:
        source = given.get("chat_template")
        template = self.template.replaced_by(source) if source else self.template
        continues = given.get("continue_final_message", False)
        if continues and given.get("add_generation_prompt"):
            raise InputError("continue_final_message cannot be combined with add_generation_prompt")
        variables = dict(self._template_variables)
        if effort := given.get("reasoning_effort"):
            variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        variables |= given.get("chat_template_kwargs", {})
        if variables.get("enable_thinking") and "[MODEL_SETTINGS]" in template.source():
            variables.setdefault("reasoning_effort", "high")  # Mistral's have no other switch
        if "reasoning_effort" in variables:
            variables["reasoning_effort"] = template.nearest_effort(variables["reasoning_effort"])
        opens_turn = given.get("add_generation_prompt", not continues)
        prompt = template.prompt(messages, given.get("tools"), variables, opens_turn, continues)
        self.tokenizer.refuse_control_tokens(
            [messages, given.get("tools"), variables], template.source(bool(given.get("tools")))
        )
        return template, prompt

    def _end_tokens(self, template: ChatTemplate | None) -> list[int]:
        """The checkpoint's and the tokenizer's; and in a chat, those that end the assistant's turn."""
        tokens: list[int | None] = [*self.info.eos_token_ids]
        if tokenizer := self.optional_tokenizer:
            tokens.append(tokenizer.end_token)
        if tokenizer and template:
            with suppress(InputError):
                form = format_of(template.source())
                tokens += (tokenizer.added.get(tag) for tag in form.ends)
                first = tokenizer.encode(template.after_reply[:256], False)[:1]
                tokens += (
                    i for text, i in tokenizer.special.items() if [i] == first and text not in form.tags
                )
        return [
            token for token in dict.fromkeys(tokens) if token is not None and token < self.info.vocab_size
        ]

    def _tokens(self, prompt: Prompt, add_special_tokens: bool, params: SamplingParams) -> list[int]:
        if (count := params.truncate_prompt_tokens) is None:
            if isinstance(prompt, str):
                return self.encode(prompt, add_special_tokens)
            return self.check_tokens("prompt", prompt)
        if count > self.info.max_model_len:
            raise InputError(
                f"truncate_prompt_tokens must be at most max_model_len, {self.info.max_model_len}"
            )
        if count < 0:
            count = max(1, self.info.max_model_len - (1 if params.max_tokens is None else params.max_tokens))
        if isinstance(prompt, str):
            return self.tokenizer.encode_end(prompt, count, add_special_tokens)
        return check_token_ids("prompt", prompt)[-count:]

    def _request(
        self,
        prompt: Prompt,
        add_special_tokens: bool,
        params: SamplingParams,
        adapter: str | None,
        template: ChatTemplate | None,
        expected: ReplyFormat | None,
        tools: ToolChoice,
    ) -> Request:
        if not isinstance(adapter, str | None):
            raise InputError(f"adapter must be the name of a loaded adapter, not {adapter!r:.100}")
        params = self.generation.with_defaults(params)
        if self._seeds and params.seed is None:
            params.seed = self._seeds.getrandbits(64)
        ids = self._tokens(prompt, add_special_tokens, params)
        constraint, grammar = params.constraint, None
        is_forced = tools.required or constraint is not None
        if self.generation.stop_strings and not params.ignore_eos and not is_forced and self.has_tokenizer:
            params.stop = [*(params.stop or ()), *self.generation.stop_strings]
        if params.stop and not self.has_tokenizer:
            raise InputError(f"stop needs a tokenizer, and {self.text_folder} has no tokenizer.json")
        expected = expected and replace(
            expected, constrained=constraint is not None, must_call=tools.required
        )
        ends = self._end_tokens(template)
        if constraint or tools.offered:
            if params.ignore_eos:
                raise InputError("ignore_eos cannot be combined with a schema or tools")
            grammar = self.grammars.compile(constraint, tools, expected or ReplyFormat())
            ends += grammar.end_tokens
        options = self._engine_options(params, len(ids), ends, is_forced)
        options |= {"prompt_token_ids": TokenList(ids), "adapter": adapter or ""}
        plan = TextPlan(self.optional_tokenizer, params, expected)
        is_json = constraint and (constraint.json is not None or constraint.json_object)
        harmless = plan.answer_stops if tools.required else ()
        if (tools.required or is_json) and (params.stop_token_ids or {*(params.stop or ())} - {*harmless}):
            raise InputError("stop and stop_token_ids would cut short a schema's JSON or a required call")
        return Request(
            ids, params, adapter, plan, options, grammar, prompt if isinstance(prompt, str) else None
        )

    def _engine_options(
        self, params: SamplingParams, prompt_length: int, ends: list[int], is_forced: bool
    ) -> dict[str, Any]:
        info, generation = self.info, self.generation
        room = max(1, info.max_model_len - prompt_length)
        fewest, most = generation.lengths(params, prompt_length, room)
        options = {name: getattr(params, name) for name in _AS_GIVEN} | {
            "min_tokens": params.min_tokens if is_forced else fewest,
            "max_tokens": most,
            "top_logprobs": params.logprobs,
            "stop_token_ids": [*(params.stop_token_ids or ()), *(() if params.ignore_eos else ends)],
            "bad_words": list(self._spellings(params.bad_words or ())),
            "bad_words_ids": generation.bad_words(ends, info.vocab_size),
            "begin_suppress_tokens": [
                t for t in generation.begin_suppress_tokens if 0 <= t < info.vocab_size
            ],
        }
        if params.allowed_token_ids is not None:
            options["allowed_token_ids"] = TokenList({*params.allowed_token_ids})
        return without_nulls(options)

    def _spellings(self, words: Sequence[str]) -> Iterator[list[int]]:
        """A word is other tokens after a space than at the start of a line."""
        for word in filter(None, map(str.lstrip, words)):
            yield self.tokenizer.encode(word, add_special_tokens=False)
            yield self.tokenizer.encode(" " + word, add_special_tokens=False)
