"""A request's options. Their types are checked here, and most of their ranges by the engine."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, fields
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field

from vdcores._core import MAX_TOP_LOGPROBS, InputError
from vdcores.checks import Flag, Integer, Number, Text, at_most, checked_as, integer, validate_fields
from vdcores.files import parse_object, without_nulls

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_LISTED_TOKENS = 300  # the engine's limit for logit_bias
MAX_VOCABULARY = 1 << 20


def is_list_of(values: object, *kinds: type) -> bool:
    """Judges by the first entry, to tell the forms of a prompt apart."""
    return isinstance(values, list | tuple) and any(isinstance(value, kinds) for value in values[:1])


def _as_list(value: object) -> object:
    if not isinstance(value, str | list | tuple):
        raise ValueError(f"must be a string or a list of strings, not {type(value).__name__}")
    return [value] if isinstance(value, str) else value


def _phrases(limit: int) -> Any:
    """A string or a list of them. An empty one asks for nothing."""
    return checked_as(
        Annotated[
            list[Annotated[str, Field(strict=True, max_length=MAX_STOP_LENGTH)]],
            BeforeValidator(_as_list),
            AfterValidator(lambda phrases: [phrase for phrase in phrases if phrase]),
            at_most(limit),
        ]
    )


def _token_ids(limit: int) -> Any:
    return checked_as(Annotated[list[Integer], Field(fail_fast=True), at_most(limit)])


Stops = Annotated[str | Sequence[str], _phrases(MAX_STOPS)]
_Logprobs = Annotated[int, integer(0, MAX_TOP_LOGPROBS)]
_Schema = Annotated[Mapping[str, Any], checked_as(dict[str, Any])]
# The keys of a JSON object are strings.
_TokenKey = Annotated[Integer, BeforeValidator(lambda k: int(k) if str(k)[:20].isdecimal() else k)]
_Biases = Annotated[dict[_TokenKey, Number], at_most(MAX_LISTED_TOKENS)]


@dataclass
class StructuredOutputsParams:
    """What the reply must match. At most one field is set."""

    json: Annotated[str | Mapping[str, Any], checked_as(dict[str, Any])] | None = None
    regex: Text | None = None
    choice: Annotated[Sequence[str], checked_as(Annotated[list[Text], Field(fail_fast=True)])] | None = None
    grammar: Text | None = None
    json_object: Flag | None = None

    def __post_init__(self) -> None:
        if isinstance(self.json, str):
            self.json = parse_object(self.json, "structured_outputs.json", keep_nulls=True)
        validate_fields(self, "structured_outputs.")
        self.json_object = self.json_object or None
        if len(given := without_nulls(vars(self))) > 1:
            raise InputError(f"structured_outputs takes one constraint, not {' and '.join(given)}")
        if self.choice == []:
            raise InputError("structured_outputs.choice is empty")


def _as_structured(value: object) -> StructuredOutputsParams | None:
    members = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if not isinstance(members, dict):
        raise InputError(f"structured_outputs must be an object, not {value!r:.40}")
    members = without_nulls(members)
    if unknown := members.keys() - {field.name for field in fields(StructuredOutputsParams)}:
        raise InputError(f"structured_outputs.{min(map(str, unknown)):.60} is not supported")
    result = StructuredOutputsParams(**members)
    return result if without_nulls(vars(result)) else None


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. docs/python.md explains each option.

    The length, temperature, three filters and repetition penalty default to the checkpoint's.
    """

    n: Annotated[int, integer(1, MAX_CHOICES)] = 1
    max_tokens: Annotated[int, integer(0)] | None = None
    min_tokens: Annotated[int, integer(0)] | None = None
    thinking_token_budget: Annotated[int, integer(-1)] | None = None
    temperature: Number | None = None
    top_k: Integer | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    seed: Annotated[int, integer(1 - 2**64, 2**64 - 1)] | None = None
    repetition_penalty: Number | None = None
    presence_penalty: Number | None = 0.0
    frequency_penalty: Number | None = 0.0
    logit_bias: Annotated[Mapping[int, float], checked_as(_Biases)] | None = None
    bad_words: Annotated[Sequence[str], _phrases(MAX_LISTED_TOKENS)] | None = None
    allowed_token_ids: Annotated[Sequence[int], _token_ids(MAX_VOCABULARY)] | None = None
    logprobs: _Logprobs | None = None
    prompt_logprobs: _Logprobs | None = None
    stop: Stops | None = None
    stop_token_ids: Annotated[Sequence[int], _token_ids(MAX_LISTED_TOKENS)] | None = None
    ignore_eos: Flag = False
    include_stop_str_in_output: Flag = False
    skip_special_tokens: Flag = True
    truncate_prompt_tokens: Annotated[int, integer(-1)] | None = None
    json_schema: _Schema | None = None
    structured_outputs: Annotated[StructuredOutputsParams | Mapping[str, Any], checked_as(Any)] | None = None
    cache_salt: Text | None = None
    priority: Integer = 0

    def __post_init__(self) -> None:
        validate_fields(self)
        if self.structured_outputs is not None:
            self.structured_outputs = _as_structured(self.structured_outputs)
        if self.structured_outputs and self.json_schema is not None:
            raise InputError("structured_outputs cannot be combined with a JSON schema given another way")
        if self.truncate_prompt_tokens == 0:
            raise InputError("truncate_prompt_tokens must be 1 or more, or -1 for all that fit")
        if self.max_tokens is not None and (self.min_tokens or 0) > self.max_tokens:
            raise InputError(f"min_tokens is {self.min_tokens}, but max_tokens is {self.max_tokens}")

    @property
    def constraint(self) -> StructuredOutputsParams | None:
        """What the reply must match, whichever way that was given."""
        if self.json_schema is not None:
            return StructuredOutputsParams(json=self.json_schema)
        return None if self.structured_outputs is None else _as_structured(self.structured_outputs)

    @property
    def implies_a_draw(self) -> bool:
        """Whether it sets an option that would mean nothing to a greedy reply."""
        filters = (self.top_k or 0) > 0 or self.top_p not in (None, 1) or bool(self.min_p)
        return filters or self.seed is not None or self.n > 1

    def clone(self) -> Self:
        return deepcopy(self)
