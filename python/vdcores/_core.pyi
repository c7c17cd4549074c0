"""The C++ engine. include/vdcores/engine.h documents each name."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, NoReturn, TypeAlias

import numpy as np
from numpy.typing import NDArray

MAX_TOP_LOGPROBS: int

class InputError(ValueError):
    """A file, option or request was refused. Nothing has changed."""

class DeviceError(RuntimeError):
    """A run failed on the device. The next run starts clean."""

class TokenList:
    """Token ids that are converted once, for many requests."""

    def __init__(self, token_ids: Iterable[int]) -> None: ...

class Output:
    """One token of a request, or its end, or both."""

    @property
    def request_id(self) -> int: ...
    @property
    def token(self) -> int | None:
        """None when the request was cancelled, failed or asked for none. A stop token is included."""
    @property
    def logprob(self) -> float: ...
    @property
    def top_logprobs(self) -> list[tuple[int, float]]: ...
    @property
    def prompt_logprobs(self) -> Iterable[tuple[float, int, list[tuple[int, float]]]]:
        """In a first output: for each prompt token but the first, its logprob, rank and likeliest tokens."""
    @property
    def finish_reason(self) -> Literal["stop", "length", "cancelled", "error"] | None: ...
    @property
    def error(self) -> str: ...
    @property
    def device_fault(self) -> bool: ...
    @property
    def cached_tokens(self) -> int: ...
    @property
    def drafted_tokens(self) -> int: ...
    @property
    def accepted_tokens(self) -> int: ...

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
    def max_lora_rank(self) -> int: ...
    @property
    def eos_token_ids(self) -> list[int]: ...
    @property
    def device(self) -> str: ...
    @property
    def weight_format(self) -> str: ...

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
        quantization: str = "auto",
        kv_cache_dtype: str = "auto",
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
        deterministic: bool = False,
        speculative_config: str = "",
        enable_lora: bool = False,
        on_compile: Callable[[int, int], None] | None = None,
        on_progress: Callable[[int, int], None] | None = None,
        on_notice: Callable[[str], None] | None = None,
    ) -> None:
        """Load a local folder or a shape name. A number left at 0 takes the device's default."""
    def add(
        self,
        prompt_token_ids: Sequence[int] | TokenList,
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
        cache_salt: str = "",
        priority: int = 0,
        min_tokens: int = 0,
        allowed_token_ids: Sequence[int] | TokenList | None = None,
        bad_words: Sequence[Sequence[int]] = ...,
        bad_words_ids: Sequence[Sequence[int]] = ...,
        begin_suppress_tokens: Sequence[int] = ...,
        prompt_logprobs: int | None = None,
    ) -> int:
        """Queue a request and return its id, or raise InputError.

        Without `max_tokens` it runs until the context is full; a `max_tokens` that does not fit is
        refused. `token_mask(generated, allowed)` gets the tokens since its last call and a zeroed
        array of (vocab_size + 31) // 32 words, in which it sets the bits of the allowed tokens.
        Requests share KV only if their `cache_salt`, of at most 1024 bytes, is equal.
        """
    def cancel(self, request_id: int) -> None: ...
    def set_paused(self, request_id: int, paused: bool) -> None:
        """A paused request gives back its pages, counts as waiting, and is no work for `step`."""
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
    def _draft_in_full(self) -> None:
        """For tests, while there is no work: every step drafts all that it can, whatever that costs."""
    @property
    def info(self) -> ModelInfo: ...
    def stats(self) -> EngineStats: ...

# The graph API. An `object` is any array that DLPack can export.

class Tensor:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> str: ...
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

class Device:
    def __init__(self, name: str = "auto", threads: int = 0) -> None: ...
    def allocate(self, shape: Sequence[int], dtype: str = "f32") -> Tensor: ...
    def copy(self, source: object, target: object) -> None: ...
    def upload(self, array: object, dtype: str | None = None) -> Tensor: ...
    def pack(self, *parts: object, runs: int = 1) -> Tensor: ...
    def pack_gated(self, gate: object, up: object) -> Tensor: ...
    def kv_cache(self, pages: int, kv_heads: int, head_dim: int) -> Tensor: ...
    def synchronize(self) -> None: ...

class SameObjectTest:
    def __bool__(self) -> bool: ...

class Value:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def name(self) -> str: ...
    @property
    def T(self) -> Value: ...
    def __getitem__(self, key: builtins.slice | tuple[builtins.slice, builtins.slice]) -> Value: ...
    def __lt__(self, other: Value | float) -> Value: ...
    def __le__(self, other: Value | float) -> Value: ...
    def __gt__(self, other: Value | float) -> Value: ...
    def __ge__(self, other: Value | float) -> Value: ...
    def __add__(self, other: Value | float) -> Value: ...
    def __sub__(self, other: Value | float) -> Value: ...
    def __mul__(self, other: Value | float) -> Value: ...
    def __truediv__(self, other: Value | float) -> Value: ...
    def __radd__(self, other: float) -> Value: ...
    def __rsub__(self, other: float) -> Value: ...
    def __rmul__(self, other: float) -> Value: ...
    def __rtruediv__(self, other: float) -> Value: ...
    def __matmul__(self, other: Value) -> Value: ...
    def __neg__(self) -> Value: ...

_Sequences: TypeAlias = Sequence[tuple[int, int, Sequence[int]] | tuple[int, int, Sequence[int], int]]

class Profile:
    summary: str
    perfetto_json: str
    svg: str

class Program:
    def run(self, *, sequences: _Sequences = (), stream: int | None = None, **tensors: object) -> None: ...
    def __call__(
        self, *, sequences: _Sequences = (), stream: int | None = None, **tensors: object
    ) -> dict[str, Tensor]: ...
    def trace(
        self, *, sequences: _Sequences = (), stream: int | None = None, **tensors: object
    ) -> Profile: ...

class Graph:
    def input(self, name: str, shape: Sequence[int | None], dtype: str = "f32") -> Value: ...
    def constant(self, name: str, array: object) -> Value: ...
    def weight(self, name: str, array: object, *, quantization: str = "none") -> Value: ...
    def state(self, name: str, array: object) -> Value: ...
    def update(self, state: Value, value: Value) -> None: ...
    def listing(self, fused: bool = False, schedule: str | PathLike[str] = "") -> str: ...
    def output(self, name: str, value: Value, dtype: str | None = None) -> None: ...
    def inspect(
        self,
        machine: str = "h100",
        schedule: str | PathLike[str] = "",
        cores: Sequence[int] = (0,),
        rows: int = 1,
    ) -> str: ...
    def compile(self, device: Device, schedule: str | PathLike[str] = "") -> Program: ...

def linear(
    x: Value,
    weight: Value,
    *,
    rms_gain: Value | None = None,
    eps: float = 1e-5,
    bias: Value | None = None,
    add: Value | None = None,
    name: str = "",
) -> Value: ...
def matmul(a: Value, b: Value, *, transpose_b: bool = False, name: str = "") -> Value: ...
def rms_norm(x: Value, gain: Value, *, eps: float = 1e-5, name: str = "") -> Value: ...
def layer_norm(
    x: Value, gain: Value, bias: Value | None = None, *, eps: float = 1e-5, name: str = ""
) -> Value: ...
def softmax(x: Value, *, name: str = "") -> Value: ...
def attention(
    qkv: Value,
    cache: Value,
    frequencies: Value,
    *,
    heads: int,
    kv_heads: int,
    window: int = 0,
    rope_scale: float = 1,
    q_gain: Value | None = None,
    k_gain: Value | None = None,
    eps: float = 1e-5,
    sinks: Value | None = None,
    name: str = "",
) -> Value: ...
def head_norm(x: Value, gain: Value | int, *, eps: float = 1e-5, name: str = "") -> Value: ...
def rope(
    x: Value, frequencies: Sequence[float], *, head_dim: int = 0, scale: float = 1, name: str = ""
) -> Value: ...
def attend(
    q: Value,
    k: Value,
    v: Value,
    cache: Value,
    *,
    head_dim: int,
    window: int = 0,
    score_scale: float = 0,
    sinks: Value | None = None,
    query_growth: tuple[float, int] = (0, 1),
    name: str = "",
) -> Value: ...
def attend_again(q: Value, earlier: Value, *, name: str = "") -> Value: ...
def delta_rule(
    qkv: Value,
    z: Value,
    b: Value,
    a: Value,
    state: Value,
    *,
    taps: Value,
    a_log: Value,
    dt_bias: Value,
    gain: Value,
    key_heads: int,
    key_dim: int,
    eps: float = 1e-6,
    name: str = "",
) -> Value: ...
def delta_rule_state_cols(*, value_heads: int, key_dim: int) -> int: ...
def experts(
    x: Value,
    logits: Value,
    gate: Value,
    up: Value,
    down: Value,
    *,
    gate_bias: Value | None = None,
    up_bias: Value | None = None,
    down_bias: Value | None = None,
    name: str = "",
    chosen: int,
    renormalize: bool = True,
    logit_scale: float = 1.0,
    scales: Value | None = None,
    activation: str = "silu",
    sharpness: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Value: ...
def top_k(x: Value, k: int, *, name: str = "") -> tuple[Value, Value]: ...
def where(condition: Value, if_true: Value | float, if_false: Value | float, *, name: str = "") -> Value: ...
def slice(x: Value, begin: int, end: int, *, axis: int = 1, name: str = "") -> Value: ...
def split(x: Value, widths: Sequence[int], *, name: str = "") -> list[Value]: ...
def concat(parts: Sequence[Value], *, axis: int = 1, name: str = "") -> Value: ...
def reshape(x: Value, shape: Sequence[int], *, name: str = "") -> Value: ...
def transpose(x: Value, *, name: str = "") -> Value: ...
def gather(table: Value, indices: Value, *, name: str = "") -> Value: ...
def argmax(x: Value, *, name: str = "") -> Value: ...
def map(function: str, a: Value | float, b: Value | float | None = None, *, name: str = "") -> Value: ...
def reduce(reduction: str, x: Value, *, axis: int = 1, name: str = "") -> Value: ...
def call(op: str, inputs: Sequence[Value], parameters: Sequence[float] = (), *, name: str = "") -> Value: ...
def load_plugin(path: str | PathLike[str]) -> None: ...

INCLUDE_FOLDERS: str

class KernelReport:
    handlers: list[str]
    registers: int
    stack_bytes: int
    spill_bytes: int
    serializes_wgmma: bool

def fill_kernel_cache(
    model: str,
    machine: str | None,
    *,
    device: str = "auto",
    quantization: str = "auto",
    kv_cache_dtype: str = "auto",
    max_num_seqs: int = 0,
    max_num_batched_tokens: int = 0,
    enable_lora: bool = False,
    schedule: str = "",
    deterministic: bool = False,
    speculative_config: str = "",
    on_compile: Callable[[int, int], None] | None = None,
) -> list[KernelReport]: ...

# Model families.

class Config:
    vocab: int
    hidden: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    tied_embeddings: bool
    rope_frequencies: list[float]
    rope_scale: float
    def has(self, key: str) -> bool: ...
    def flag(self, key: str, fallback: bool = False) -> bool: ...
    def integer(self, key: str, fallback: int | None = None) -> int: ...
    def number(self, key: str, fallback: float | None = None) -> float: ...
    def text(self, key: str, fallback: str | None = None) -> str: ...
    def texts(self, key: str) -> list[str]: ...
    def of_layer(self, index: int, is_sliding: bool) -> Config: ...
    def reject(self, key: str, objection: str) -> NoReturn: ...

class Module:
    @property
    def name(self) -> str: ...
    def __getitem__(self, child: str | int) -> Module: ...
    def matrix(self, tensor: str, rows: int, cols: int) -> Value: ...
    def row(self, tensor: str, cols: int, offset: float = 0) -> Value: ...
    def embed(self, tokens: Value, vocab: int, cols: int) -> Value: ...
    def linear(self, x: Value, cols: int, bias: bool = False) -> Value: ...
    def linears(self, x: Value, widths: Sequence[int]) -> list[Value]: ...
    def rms_norm(self, x: Value, eps: float, gain_offset: float = 0) -> Value: ...
    def head_norm(self, x: Value, head_dim: int, eps: float, gain_offset: float = 0) -> Value: ...
    def attend(
        self,
        q: Value,
        k: Value,
        v: Value,
        *,
        head_dim: int,
        window: int = 0,
        score_scale: float = 0,
        sinks: Value | None = None,
    ) -> Value: ...
    def previous(self, x: Value) -> Value: ...

def register_family(
    model_type: str,
    defaults: str,
    logits: Callable[[Module, Config, Value], Value],
    multimodal_type: str = "",
) -> None: ...
def configured_rope(x: Value, config: Config) -> Value: ...
def self_attention(
    m: Module,
    config: Config,
    x: Value,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    window: int = 0,
    head_norms: bool = False,
    gain_offset: float = 0,
    sinks: bool = False,
    score_scale: float = 0,
) -> Value: ...
def gated_mlp(m: Module, config: Config, x: Value, bias: bool = False) -> Value: ...
def expert_mlps(
    m: Module,
    x: Value,
    logits: Value,
    inner: int,
    *,
    bias: bool = False,
    chosen: int,
    renormalize: bool = True,
    logit_scale: float = 1.0,
    scales: Value | None = None,
    activation: str = "silu",
    sharpness: float = 1.0,
    limit: float = 0.0,
    up_offset: float = 0.0,
) -> Value: ...
def language_head(root: Module, config: Config, x: Value) -> Value: ...
def decoder(
    root: Module, config: Config, tokens: Value, layer: Callable[[Module, int, Value], Value]
) -> Value: ...
def sliding_windows(
    config: Config, enabled: bool = True, full_layers: int = 0, full_every: int = 0
) -> list[int]: ...
def causal_conv(m: Module, x: Value, taps: int) -> Value: ...
def gated_delta_rule(
    m: Module,
    qkv: Value,
    z: Value,
    b: Value,
    a: Value,
    *,
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    taps: int = 4,
    eps: float = 1e-6,
) -> Value: ...

# The commands `inspect` and `trace`.

def inspect_model(
    model: str,
    *,
    contexts: Sequence[int],
    prefill: int,
    schedule: str,
    quantization: str,
    kv_cache_dtype: str = "auto",
    deterministic: bool = False,
    speculative_config: str = "",
    on_notice: Callable[[str], object],
    machine: str,
    cores: Sequence[int],
    graph: bool,
) -> str: ...
def trace_model(
    model: str,
    *,
    contexts: Sequence[int],
    prefill: int,
    schedule: str,
    quantization: str,
    kv_cache_dtype: str = "auto",
    deterministic: bool = False,
    speculative_config: str = "",
    on_notice: Callable[[str], object],
    device: str,
    threads: int,
    title: str,
    window_us: float,
) -> Profile: ...
def save_schedule(schedule: str, path: str) -> None: ...

# The text of a reply. The headers in src/reply document each name.

class StopList:
    def __init__(self, stops: Sequence[str], hidden: Sequence[str], inclusive: bool = False) -> None: ...

class StopStrings:
    hit: str
    def __init__(self, stops: StopList) -> None: ...
    def push(self, text: str, final: bool = False, may_stop: bool = True, hidden: str = "") -> str: ...

class ToolFormat:
    think_open: str
    think_close: str
    tags: list[str]
    ends: list[str]
    efforts: list[str]
    always_may_think: bool

class ExpectedReply:
    end_of_thinking: str
    def __init__(
        self,
        tool_format: ToolFormat,
        functions: dict[str, Mapping[str, Any]],
        must_call: bool,
        may_think: bool,
        starts_thinking: bool,
        constrained: bool,
        continues: bool,
    ) -> None: ...
    def grammar(
        self,
        answer: str,
        must_call: bool,
        parallel: bool,
        tags: dict[str, str],
        compiles: Callable[[str], bool],
    ) -> str: ...

_PieceKind: TypeAlias = Literal["reasoning", "content", "call", "arguments"]

class ReplyReader:
    hit: str
    unread: int
    def __init__(self, expected: ExpectedReply, stops: Sequence[str], inclusive: bool) -> None: ...
    def push(
        self, text: str, final: bool, may_stop: bool
    ) -> tuple[str, str, str, list[tuple[str, str]], list[tuple[_PieceKind, str]]]:
        """The text as written, the content, the thinking, the whole calls, and the pieces."""

class ThinkingBudget:
    def __init__(self, expected: ExpectedReply, tokens: int, closing: Sequence[int]) -> None: ...
    def follow(self, generated: Sequence[tuple[int, bytes]], allowed: NDArray[np.int32]) -> None: ...

def write_prompt(
    source: str,
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    continues: bool,
    render: Callable[[str, str], tuple[str, bool]],
) -> tuple[str, bool, list[str]]:
    """The prompt or an error, whether it is an error, and the names of the tools that are shown."""

def format_of(template: str) -> ToolFormat: ...
def json_rule(schema: dict[str, Any]) -> str: ...
