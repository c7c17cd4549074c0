"""The C++ engine. include/vdcores/engine.h documents each name."""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

MAX_TOP_LOGPROBS: int

class InputError(ValueError):
    """A file, option or request was refused. Nothing has changed."""

class DeviceError(RuntimeError):
    """A run failed on the device. The next run starts clean."""

class Output:
    """One token of a request, or its end, or both."""

    @property
    def request_id(self) -> int: ...
    @property
    def token(self) -> int | None:
        """None when the request was cancelled or failed. A stop token is included."""
    @property
    def logprob(self) -> float: ...
    @property
    def top_logprobs(self) -> list[tuple[int, float]]: ...
    @property
    def finish_reason(self) -> Literal["stop", "length", "cancelled", "error"] | None: ...
    @property
    def error(self) -> str: ...
    @property
    def cached_tokens(self) -> int: ...

class ModelInfo:
    @property
    def vocab_size(self) -> int: ...
    @property
    def max_model_len(self) -> int: ...
    @property
    def max_num_seqs(self) -> int: ...
    @property
    def max_num_batched_tokens(self) -> int: ...
    @property
    def kv_cache_tokens(self) -> int: ...
    @property
    def max_loras(self) -> int: ...
    @property
    def eos_token_ids(self) -> list[int]: ...
    @property
    def device(self) -> str: ...

class EngineStats:
    @property
    def running(self) -> int: ...
    @property
    def waiting(self) -> int: ...
    @property
    def pages_used(self) -> int: ...
    @property
    def pages_free(self) -> int: ...
    @property
    def pages_total(self) -> int: ...
    @property
    def preemptions(self) -> int: ...
    @property
    def device_faults(self) -> int: ...
    @property
    def healthy(self) -> bool:
        """False from a device fault until a step succeeds."""

class Engine:
    """Thread-safe. `step` and `logits` take turns, and no other method waits for them."""

    def __init__(
        self,
        model: str,
        *,
        device: str = "auto",
        max_model_len: int = 0,
        max_num_seqs: int = 0,
        max_num_batched_tokens: int = 0,
        kv_cache_tokens: int = 0,
        gpu_memory_utilization: float = 0.9,
        enable_prefix_caching: bool = True,
        threads: int = 0,
        max_loras: int = 0,
        max_lora_rank: int = 0,
        tokenizer_size: int = 0,
        schedule: str = "",
        device_timeout_s: float = 0.0,
        poison_buffers: bool = False,
        on_progress: Callable[[int, int], None] | None = None,
        on_notice: Callable[[str], None] | None = None,
    ) -> None:
        """Load a local folder or a shape name. A number left at 0 takes the device's default."""
    def add(
        self,
        prompt_token_ids: Sequence[int],
        *,
        max_tokens: int | None = None,
        temperature: float = 1.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        seed: int | None = None,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] = ...,
        top_logprobs: int = 0,
        stop_token_ids: Sequence[int] = ...,
        ignore_eos: bool = False,
        adapter: str = "",
        token_mask: Callable[[list[int], NDArray[np.int32]], None] | None = None,
    ) -> int:
        """Queue a request and return its id, or raise InputError.

        Without `max_tokens` it runs until the context is full; a `max_tokens` that does not fit is
        refused. `token_mask(generated, allowed)` gets the tokens since its last call and a zeroed
        array of (vocab_size + 31) // 32 words, in which it sets the bits of the allowed tokens.
        """
    def cancel(self, request_id: int) -> None: ...
    def step(self) -> list[Output]:
        """Wait for one step. The list may be empty. A device fault comes as "error" outputs."""
    def has_work(self) -> bool:
        """Call `step` while this holds. It may hold for one step after the last output."""
    def load_adapter(self, name: str, folder: str) -> None: ...
    def unload_adapter(self, name: str) -> None: ...
    def adapters(self) -> list[str]: ...
    def logits(
        self, sequences: Sequence[Sequence[int]], rows_per_step: int, adapters: Sequence[str] = ...
    ) -> list[NDArray[np.float32]]:
        """Teacher forcing: a [length, vocab_size] array for each sequence."""
    @property
    def info(self) -> ModelInfo: ...
    def stats(self) -> EngineStats: ...
