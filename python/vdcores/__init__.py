"""Language models on virtual decoupled cores. See docs/python.md."""

from vdcores._core import DeviceError, InputError
from vdcores.llm import LLM, AsyncLLM
from vdcores.outputs import CompletionOutput, Delta, RequestOutput
from vdcores.params import SamplingParams

__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Delta",
    "DeviceError",
    "InputError",
    "RequestOutput",
    "SamplingParams",
]
