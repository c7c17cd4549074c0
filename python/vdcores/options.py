"""The options of a model, which are both `LLM`'s keywords and the engine flags."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict, get_type_hints

from pydantic import BeforeValidator

from vdcores._core import MAX_TOP_LOGPROBS, InputError
from vdcores.checks import Flag, Integer, Number, Text, checked_as, integer, validate
from vdcores.files import without_nulls
from vdcores.hub import resolve_draft


def _as_text(value: object) -> str:
    if not isinstance(value, str | Path):
        raise ValueError(f"must be a string or a path, not {value!r:.40}")
    return str(value)


_Location = Annotated[str | Path, checked_as(Annotated[str, BeforeValidator(_as_text)])]
_Settings = Annotated[Mapping[str, Any], checked_as(dict[str, Any])]


class Options(TypedDict, total=False):
    """docs/python.md explains them."""

    device: Text
    quantization: Text
    kv_cache_dtype: Text
    max_model_len: Integer
    max_num_seqs: Integer
    max_num_batched_tokens: Integer
    kv_cache_tokens: Annotated[int, integer(0, 2**62)]
    gpu_memory_utilization: Number
    enable_prefix_caching: Flag
    threads: Integer
    adapters: Annotated[Mapping[str, str | Path], checked_as(Any)]
    enable_lora: Flag
    max_loras: Integer
    max_lora_rank: Integer
    revision: Text
    download_dir: _Location
    tokenizer: _Location
    chat_template: _Location
    default_chat_template_kwargs: _Settings
    generation_config: Literal["auto", "vllm"]
    override_generation_config: _Settings
    seed: Annotated[int, integer(1 - 2**64, 2**64 - 1)]
    schedule: _Location
    device_timeout_s: Number
    poison_buffers: Flag
    deterministic: Flag
    speculative_config: _Settings


_EITHER = (False, True)
_ONE_DEVICE = "a model runs on one device; `serve --replicas` runs copies"
_ON_DEVICE = "weights and KV stay on the device"
# vLLM's other options: the values at which we do what they ask (None for any), and why only those.
AS_IN_VLLM: dict[str, tuple[tuple[object, ...] | None, str]] = {
    "dtype": (("auto", "bfloat16"), "the arithmetic is bfloat16"),
    "tensor_parallel_size": ((1,), _ONE_DEVICE),
    "pipeline_parallel_size": ((1,), _ONE_DEVICE),
    "data_parallel_size": ((1,), _ONE_DEVICE),
    "swap_space": ((0,), _ON_DEVICE),
    "cpu_offload_gb": ((0,), _ON_DEVICE),
    "block_size": ((16,), "a page holds 16 tokens"),
    "max_logprobs": ((MAX_TOP_LOGPROBS,), "the limit is fixed"),
    "load_format": (("auto", "safetensors"), "only safetensors are read"),
    "tokenizer_mode": (("auto", "hf"), "only tokenizer.json is read"),
    "runner": (("auto", "generate"), "models only generate"),
    "task": (("auto", "generate"), "models only generate"),
    "config_format": (("auto", "hf"), "only config.json is read"),
    "distributed_executor_backend": (("uni", "mp"), _ONE_DEVICE),
    "disable_custom_all_reduce": (_EITHER, "it is true or false"),
    "scheduling_policy": (("fcfs", "priority"), "requests run by priority, and then in order"),
    "chat_template_content_format": (("auto",), "the template is tried with both"),
    "enable_chunked_prefill": ((True,), "long prompts are always cut into chunks"),
    "async_scheduling": ((True,), "a step is always planned while the last one runs"),
    "trust_remote_code": (_EITHER, "it is true or false"),  # a permission that we never use
    "enforce_eager": (_EITHER, "it is true or false"),  # there are no CUDA graphs
    "disable_log_stats": (_EITHER, "it is true or false"),
    "language_model_only": (_EITHER, "it is true or false"),
    "limit_mm_per_prompt": (None, ""),  # prompts hold only text
    "max_cpu_loras": (None, ""),  # adapters wait in their files
}


def check_options(options: Mapping[str, object], table: type) -> dict[str, Any]:
    """Those of the options that are not None, as the types that the TypedDict `table` gives them."""
    kinds = get_type_hints(table, include_extras=True)
    if unknown := options.keys() - kinds.keys():
        raise InputError(f"there is no option {min(unknown)}; there are {', '.join(kinds)}")
    return {name: validate(kinds[name], value, name) for name, value in without_nulls({**options}).items()}


def speculation_as_text(config: Mapping[str, Any] | None, downloads: str | None = None) -> str:
    """For the engine, which checks it. A draft that a hub id names is downloaded."""
    resolved = dict(config or {})
    if isinstance(draft := resolved.get("model"), str | Path) and draft != "":
        resolved["model"] = str(resolve_draft(draft, resolved.pop("revision", None), downloads))
    try:
        return json.dumps(resolved)
    except (TypeError, ValueError) as error:
        raise InputError(f"speculative_config: {error}") from None


def with_draft_resolved(speculative_config: str) -> str:
    """The same for a flag's JSON. What is no object is left for the engine to refuse."""
    try:
        config = json.loads(speculative_config)
    except ValueError:
        return speculative_config
    return speculation_as_text(config) if isinstance(config, dict) else speculative_config


def check_model_options(options: Mapping[str, object]) -> dict[str, Any]:
    """Our own options. Those of vLLM are checked, and left out."""
    for name in options.keys() & AS_IN_VLLM.keys():
        (values, reason), value = AS_IN_VLLM[name], options[name]
        plain = str(value).removeprefix("torch.") if name.endswith("dtype") else value
        if value is not None and values is not None and plain not in values:
            allowed = " or ".join(map(str, values))
            raise InputError(f"{name} can only be {allowed}, not {value!r:.40}: {reason}")
    own = {name: value for name, value in options.items() if name not in AS_IN_VLLM}
    if own.get("max_model_len") in (-1, "auto"):
        del own["max_model_len"]
    return check_options(own, Options)
