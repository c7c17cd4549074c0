import os
from pathlib import Path

import pytest
import torch

from checkpoints import write_adapter, write_chat_checkpoint
from vdcores.hub import resolve_model

# Pinned, because tests expect its answers.
REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def real_model():
    folder = os.environ.get("VDCORES_TEST_MODEL")
    return Path(folder) if folder else resolve_model(REAL_MODEL)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Qwen3 with a tokenizer, and a template for thinking and tools."""
    return write_chat_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_adapter(tiny_model, tmp_path_factory):
    return write_adapter(tmp_path_factory.mktemp("adapter"), tiny_model, r=8)
