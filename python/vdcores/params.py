"""A request's options. Their types are checked here, and their ranges by the engine."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from vdcores._core import MAX_TOP_LOGPROBS, InputError
from vdcores.files import read_config

MAX_CHOICES = 128
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
MAX_LISTED_TOKENS = 300  # the engine's limit for logit_bias
_CHECKPOINT_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


def check_integer(name: str, value: object, bits: int = 31) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{name} must be an integer, not {value!r:.40}")
    if int(value).bit_length() > bits:
        raise InputError(f"{name} is out of range: {value!r:.40}")
    return int(value)


def check_number(name: str, value: Any) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not is_number or not abs(value) < 1e38:
        raise InputError(f"{name} must be a finite number, not {value!r:.40}")
    return float(value)


def check_token_ids(name: str, values: Any) -> list[int]:
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise InputError(f"{name} must be a list of token ids, not {values!r:.40}")
    if isinstance(values, list) and set(map(type, values)) == {int}:  # 30 times as fast
        return values.copy()
    return [check_integer(f"a token id in {name}", value) for value in values]


def _check_stops(value: object) -> list[str]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(s, str) for s in stops):
        raise InputError("stop must be a string or a list of strings")
    if len(stops) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in stops):
        raise InputError(f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} letters")
    return [stop for stop in stops if stop]


def is_list_of(values: object, *kinds: type) -> bool:
    """Judges by the first entry, to tell the forms of a prompt apart."""
    return isinstance(values, list | tuple) and any(isinstance(value, kinds) for value in values[:1])


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. docs/python.md explains each option.

    Temperature, the three filters and the repetition penalty default to the checkpoint's.
    """

    n: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    json_schema: Mapping[str, Any] | None = None
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name in ("n", "max_tokens", "top_k", "logprobs", "seed"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_integer(name, value, 64 if name == "seed" else 31))
        penalties = ("repetition_penalty", "presence_penalty", "frequency_penalty")
        for name in ("temperature", "top_p", "min_p", *penalties):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, check_number(name, value))
        if self.n is None or not 1 <= self.n <= MAX_CHOICES:
            raise InputError(f"n must be from 1 to {MAX_CHOICES}, not {self.n}")
        if not 0 <= (self.logprobs or 0) <= MAX_TOP_LOGPROBS:
            raise InputError(f"logprobs must be from 0 to {MAX_TOP_LOGPROBS}, not {self.logprobs}")
        if not isinstance(self.ignore_eos, bool):
            raise InputError("ignore_eos must be true or false")
        if not isinstance(self.cache_salt, str | None):
            raise InputError(f"cache_salt must be a string, not {self.cache_salt!r:.40}")
        if not isinstance(self.json_schema, Mapping | None):
            raise InputError(f"json_schema must be a dict, not {self.json_schema!r:.40}")
        if not isinstance(self.logit_bias, Mapping | None):
            raise InputError("logit_bias must map token ids to numbers")
        for name in ("logit_bias", "stop_token_ids"):
            if isinstance(value := getattr(self, name), Sized) and len(value) > MAX_LISTED_TOKENS:
                raise InputError(f"{name} has {len(value)} entries, but the limit is {MAX_LISTED_TOKENS}")
        self.logit_bias = {
            check_integer("a token id in logit_bias", token): check_number("logit_bias", bias)
            for token, bias in (self.logit_bias or {}).items()
        }
        if self.stop_token_ids is not None:
            self.stop_token_ids = check_token_ids("stop_token_ids", self.stop_token_ids)
        if self.stop is not None:
            self.stop = _check_stops(self.stop)


def read_defaults(folder: Path) -> SamplingParams:
    """The sampling options in the checkpoint's generation_config.json."""
    path = folder / "generation_config.json"
    config = read_config(path)
    options = {name: config[name] for name in _CHECKPOINT_DEFAULTS if name in config}
    if config.get("do_sample") is False:
        options.pop("temperature", None)
    elif config.get("do_sample"):
        options.setdefault("temperature", 1.0)
    try:
        return SamplingParams(**options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def with_defaults(params: SamplingParams, defaults: SamplingParams) -> SamplingParams:
    if not isinstance(params, SamplingParams):
        raise InputError(f"sampling_params must be a SamplingParams, not {params!r:.40}")
    unset = [name for name in _CHECKPOINT_DEFAULTS if getattr(params, name) is None]
    result = replace(params, **{name: getattr(defaults, name) for name in unset})
    if result.temperature is None:  # greedy, as in transformers, unless the request implies a draw
        options = (params.top_k, params.top_p, params.min_p, params.seed)
        result.temperature = float(params.n > 1 or any(option is not None for option in options))
    return result


def engine_options(params: SamplingParams, choice: int) -> dict[str, Any]:
    """The keywords of `Engine.add` for one of the `n` choices."""
    options = vars(params) | {"top_logprobs": params.logprobs}
    if params.seed is not None:  # a wide stride keeps choices apart from nearby seeds
        options["seed"] = (params.seed + choice * 0x9E3779B97F4A7C15) % 2**64
    for_text = ("n", "logprobs", "stop", "json_schema")
    return {k: v for k, v in options.items() if v is not None and k not in for_text}
