"""EAGLE-3's authors publish their drafts only in PyTorch's own format, which the engine does not read."""

import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from vdcores._core import InputError

PICKLED_WEIGHTS = "pytorch_model.bin"
_COPIES: dict[tuple[Path, int], TemporaryDirectory[str]] = {}  # removed when the process ends


def in_safetensors(folder: Path) -> Path:
    """`folder` itself, or a copy with converted weights if it has only pickled ones."""
    pickled = folder / PICKLED_WEIGHTS
    if not os.path.exists(pickled) or any(folder.glob("*.safetensors")):
        return folder
    version = (pickled.resolve(), pickled.stat().st_mtime_ns)
    try:
        if version not in _COPIES:
            _COPIES[version] = _converted(pickled)
        return Path(shutil.copy(folder / "config.json", _COPIES[version].name)).parent
    except OSError as error:
        raise InputError(f"{folder} cannot be converted to safetensors: {error}") from None


def _converted(pickled: Path) -> TemporaryDirectory[str]:
    lacking = InputError(f"{pickled} is read with PyTorch; `pip install 'torch>=2.6' safetensors`")
    try:
        import safetensors.torch
        import torch
    except ImportError:
        raise lacking from None
    if torch.__version__ < "2.6":  # before that, a file could run code in spite of `weights_only`
        raise lacking
    try:
        stored = torch.load(pickled, map_location="cpu", weights_only=True)
        tensors = {name: tensor.contiguous().clone() for name, tensor in stored.items()}  # none shares memory
    except Exception:  # a damaged file fails in many ways
        raise InputError(f"{pickled} is damaged, or holds something other than named tensors") from None
    copy = TemporaryDirectory(prefix="vdcores-draft-")
    Path(copy.name, "model.safetensors").write_bytes(safetensors.torch.save(tensors))
    return copy
