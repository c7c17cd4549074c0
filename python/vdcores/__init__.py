"""Language models on virtual decoupled cores. See docs/python.md."""

from vdcores._core import DeviceError, InputError
from vdcores.kernels import offer_nvrtc
from vdcores.llm import LLM, AsyncLLM
from vdcores.outputs import CompletionOutput, Delta, RequestOutput
from vdcores.params import SamplingParams
from vdcores.reply import Reply, ToolCall

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Delta",
    "DeviceError",
    "InputError",
    "Reply",
    "RequestOutput",
    "SamplingParams",
    "ToolCall",
]

offer_nvrtc()
