"""Language models on virtual decoupled cores. See docs/python.md."""

import os
from importlib import import_module
from importlib.machinery import PathFinder

TYPE_CHECKING = False  # `typing` is slow to import, and the command cannot catch Ctrl-C yet
if TYPE_CHECKING:
    from vdcores._core import DeviceError, InputError
    from vdcores.inputs import LoRARequest, TextPrompt, TokensPrompt
    from vdcores.llm import LLM, AsyncLLM
    from vdcores.llm_engine import EngineArgs, LLMEngine
    from vdcores.logprobs import Logprob
    from vdcores.outputs import CompletionOutput, Delta, RequestOutput
    from vdcores.params import SamplingParams, StructuredOutputsParams
    from vdcores.reply import Piece, Reply, ToolCall
else:

    def __getattr__(name: str) -> object:
        """Imports on first use, so that the command is ready for Ctrl-C before anything slow happens."""
        homes = ("_core", "reply", "outputs", "params", "inputs", "logprobs", "llm", "llm_engine")
        for home in homes if name in __all__ else ():
            if hasattr(module := import_module(f"vdcores.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module 'vdcores' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "LLM",
    "AsyncLLM",
    "CompletionOutput",
    "Delta",
    "DeviceError",
    "EngineArgs",
    "InputError",
    "LLMEngine",
    "LoRARequest",
    "Logprob",
    "Piece",
    "Reply",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
]


def _offer_nvrtc() -> None:
    """Names the folders of NVIDIA's wheel in the environment, so that vdcores-bench finds it too."""
    if (nvidia := PathFinder.find_spec("nvidia")) and (roots := nvidia.submodule_search_locations):
        folders = [f"{root}/{wheel}/lib" for root in roots for wheel in ("cu13", "cuda_nvrtc")]
        os.environ.setdefault("VDCORES_NVRTC_PATH", os.pathsep.join(folders))


_offer_nvrtc()
