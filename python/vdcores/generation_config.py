"""What a checkpoint's generation_config.json asks of every reply. The engine reads its end tokens."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, Self

from vdcores._core import InputError
from vdcores.checks import Flag, Integer, Number, integer, validate_fields
from vdcores.files import read_config, without_nulls
from vdcores.params import SamplingParams, Stops

_Count = Annotated[int, integer(0)]
# Settings that change transformers' reply unless they are empty or have this value, and that we lack.
_LACKING = {
    "num_beams": 1,
    "guidance_scale": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "token_healing": False,
} | dict.fromkeys(
    (
        "constraints",
        "dola_layers",
        "exponential_decay_length_penalty",
        "force_words_ids",
        "forced_bos_token_id",
        "forced_eos_token_id",
        "max_time",
        "sequence_bias",
        "watermarking_config",
    )
)
_LACKING_WHEN_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_LACKING_WHEN_GREEDY = {"penalty_alpha": 0}
_LIBRARY_MAX_LENGTH = 20  # older files hold every default of transformers, and mean nothing by it


@dataclass
class GenerationConfig:
    """The settings that we apply, under transformers' names."""

    do_sample: Flag = False
    temperature: Number = 1.0
    top_k: Integer | None = None
    top_p: Number | None = None
    min_p: Number | None = None
    repetition_penalty: Number | None = None
    max_new_tokens: _Count | None = None
    max_length: _Count | None = None
    min_new_tokens: _Count | None = None
    min_length: _Count = 0
    stop_strings: Stops = ()
    suppress_tokens: tuple[Integer, ...] = ()
    begin_suppress_tokens: tuple[Integer, ...] = ()
    bad_words_ids: tuple[tuple[Integer, ...], ...] = ()

    def __post_init__(self) -> None:
        validate_fields(self)

    @classmethod
    def read(cls, folder: Path | None, overrides: Mapping[str, Any] | None = None) -> Self:
        """The settings in `folder`, if there is one, under `overrides`."""
        names = {field.name for field in fields(cls)}
        known = {*names, *_LACKING, *_LACKING_WHEN_SAMPLING, *_LACKING_WHEN_GREEDY}
        overrides = dict(overrides or {})
        if unknown := overrides.keys() - known:
            raise InputError(f"override_generation_config cannot set {min(unknown)}")
        if overrides.get("temperature") is not None:
            overrides.setdefault("do_sample", True)
        path, settings = Path("override_generation_config"), {}
        if folder:
            path = folder / "generation_config.json"
            path = path if path.exists() else folder / "config.json"
            settings = read_config(path)
        settings = without_nulls(settings | overrides)
        lacking = _LACKING | (_LACKING_WHEN_SAMPLING if settings.get("do_sample") else _LACKING_WHEN_GREEDY)
        for name, neutral in lacking.items():
            if settings.get(name, neutral) not in (neutral, [], {}):
                raise InputError(
                    f"{path}: {name} is not supported; to run without it, "
                    f"give --override-generation-config '{{\"{name}\": null}}'"
                )
        try:
            return cls(**{name: settings[name] for name in names & settings.keys()})
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def with_defaults(self, params: SamplingParams) -> SamplingParams:
        """Fills in how to draw, where the request does not say."""
        if not isinstance(params, SamplingParams):
            raise InputError(f"sampling_params must be a SamplingParams, not {params!r:.40}")
        names = ("top_k", "top_p", "min_p", "repetition_penalty")
        result = replace(params, **{n: getattr(self, n) for n in names if getattr(params, n) is None})
        if result.temperature is None:
            result.temperature = self.temperature if self.do_sample else float(params.implies_a_draw)
        return result

    def lengths(self, params: SamplingParams, prompt: int, room: int) -> tuple[int, int | None]:
        """The fewest and most tokens of a reply that has `room`, after a prompt of that length."""
        most = params.max_tokens
        if most is None and self.max_new_tokens:
            most = min(self.max_new_tokens, room)
        elif most is None and self.max_length and prompt < self.max_length != _LIBRARY_MAX_LENGTH:
            most = min(self.max_length - prompt, room)
        if params.min_tokens:
            raised = most if params.max_tokens is not None or most is None else max(most, params.min_tokens)
            return params.min_tokens, raised
        fewest = self.min_length - prompt if self.min_new_tokens is None else self.min_new_tokens
        return max(0, min(fewest, room if most is None else most)), most

    def bad_words(self, end_tokens: list[int], vocab_size: int) -> list[list[int]]:
        """As in transformers, `bad_words_ids` cannot bar an end token, and `suppress_tokens` can."""
        words = [list(word) for word in self.bad_words_ids if len(word) > 1 or not {*word} <= {*end_tokens}]
        return words + [[token] for token in self.suppress_tokens if 0 <= token < vocab_size]
