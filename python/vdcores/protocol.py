"""Reads requests with OpenAI's keys, for the server and for `generate --requests`."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from vdcores._core import InputError
from vdcores.model import Model, Request
from vdcores.params import MAX_CHOICES, SamplingParams, is_list_of
from vdcores.tokenizer import check_unicode

_SAMPLING_KEYS = {option.name for option in fields(SamplingParams)} - {"json_schema", "logprobs"}
_CHAT_KEYS: dict[str, type | tuple[type, ...]] = {
    "tools": list,
    "tool_choice": (str, dict),
    "parallel_tool_calls": bool,
    "chat_template_kwargs": dict,
}
_READ_KEYS = _SAMPLING_KEYS | {"logprobs", "top_logprobs", "max_completion_tokens"}
_READ_KEYS |= {"response_format", "model", "stream", "stream_options", "return_token_ids"}
# These do not change the answer.
_IGNORED_KEYS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_IGNORED_KEYS |= {"prompt_cache_key", "prompt_cache_retention"}
# These would, at any other value.
_NEUTRAL_VALUES = {
    "echo": False,
    "load_inplace": False,
    "best_of": 1,
    "suffix": "",
    "modalities": ["text"],
    "min_tokens": 0,
    "skip_special_tokens": True,
    "add_generation_prompt": True,
    "continue_final_message": False,
}
_TYPE_NAMES = {bool: "true or false", str: "a string", dict: "an object", list: "a list"}


def get(body: Mapping[str, Any], key: str, kind: type | tuple[type, ...], default: Any) -> Any:
    """The value of `key`, which must be of type `kind`."""
    if (value := body.get(key)) is None:
        return default
    if not isinstance(value, kind):
        names = [_TYPE_NAMES[k] for k in (kind if isinstance(kind, tuple) else [kind])]
        raise InputError(f"{key} must be {' or '.join(names)}, not {value!r:.40}")
    return check_unicode(key, value) if isinstance(value, str) else value


def chat_request(model: Model, body: Mapping[str, Any], adapter: str | None) -> Request:
    params = _sampling_params(body, {"messages", *_CHAT_KEYS})
    options = {k: get(body, k, kind, None) for k, kind in _CHAT_KEYS.items() if k in body}
    return model.prepare_chat(body.get("messages", []), params, adapter, **options)


def completion_requests(model: Model, body: Mapping[str, Any], adapter: str | None) -> list[Request]:
    """A request for each prompt: `prompt` is text, token ids, or a list of either."""
    params = _sampling_params(body, {"prompt"})
    prompt = get(body, "prompt", (str, list), None)
    if prompt is None:
        raise InputError("the request has no prompt")
    prompts = prompt if is_list_of(prompt, str, list) else [prompt]
    if len(prompts) * params.n > MAX_CHOICES:
        raise InputError(f"the number of prompts times n must be at most {MAX_CHOICES}")
    return [model.prepare(prompt, params, adapter) for prompt in prompts]


def refuse_other_keys(body: Mapping[str, Any], known: set[str]) -> None:
    for key in sorted(body.keys() - known - _IGNORED_KEYS):
        if key not in _NEUTRAL_VALUES or body[key] != _NEUTRAL_VALUES[key]:
            raise InputError(f"the option {key!r:.60} is not supported here")


def _sampling_params(body: Mapping[str, Any], other_keys: set[str]) -> SamplingParams:
    refuse_other_keys(body, _READ_KEYS | other_keys)
    options = {key: body[key] for key in _SAMPLING_KEYS & body.keys()}
    if "max_completion_tokens" in body:
        options["max_tokens"] = body["max_completion_tokens"]
    try:
        biases = get(body, "logit_bias", dict, {})
        options["logit_bias"] = {int(token): bias for token, bias in biases.items()}
    except ValueError:
        raise InputError("logit_bias must map token ids to numbers") from None
    logprobs = body.get("logprobs", False)
    if logprobs is not True and "top_logprobs" in body and (logprobs or body["top_logprobs"]):
        raise InputError("top_logprobs needs logprobs to be true")
    if logprobs is not False:
        options["logprobs"] = body.get("top_logprobs", 0) if logprobs is True else logprobs
    return SamplingParams(**options, json_schema=_schema(body.get("response_format")))


def _schema(response_format: object) -> dict[str, Any] | None:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise InputError(
        "response_format must have the type text, json_object, or json_schema with its json_schema.schema"
    )
