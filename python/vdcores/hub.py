"""Finds the folder of a model or an adapter, downloading it from the Hugging Face Hub if need be."""

import os
import re
from pathlib import Path
from typing import Any

from vdcores._core import InputError
from vdcores.files import read_config
from vdcores.pickled import PICKLED_WEIGHTS, in_safetensors

_INDEX = "model.safetensors.index.json"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    _INDEX,
]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")


def resolve_model(model: str | Path, revision: str | None = None, cache: str | None = None) -> Path:
    """The folder of `model`: a path, or a hub id with an optional `@revision`.

    A bare word may be the name of a shape, and is left for the engine to judge.
    """
    return _local(model) or _download_weights(_at_revision(model, revision), cache, "model.safetensors")


def resolve_draft(draft: str | Path, revision: str | None = None, cache: str | None = None) -> Path:
    """As `resolve_model`, but pickled weights are taken too."""
    forms = "model.safetensors", PICKLED_WEIGHTS
    return in_safetensors(_local(draft) or _download_weights(_at_revision(draft, revision), cache, *forms))


def resolve_config(model: str | Path, revision: str | None = None, cache: str | None = None) -> Path:
    """As `resolve_model`, for those who read no weights."""
    files = ["config.json", "hf_quant_config.json"]
    return _local(model) or _download(_at_revision(model, revision), files, cache)


def resolve_tokenizer(model: str | Path, cache: str | None = None) -> Path:
    folder = _local(model) or _download(str(model), _SMALL_FILES, cache)
    if not (folder / "tokenizer.json").exists():
        raise InputError(f"tokenizer: {model} has no tokenizer.json")
    return folder


def resolve_adapter(adapter: str | Path, cache: str | None = None) -> Path:
    files = ["adapter_config.json", "adapter_model.safetensors"]
    if folder := _local(adapter):
        return folder
    folder = _download(str(adapter), files, cache)
    if not (folder / files[1]).exists():
        raise InputError(f"{adapter} has no {files[1]}; .bin files are not read")
    return folder


def _at_revision(model: str | Path, revision: str | None) -> str:
    if revision and "@" in str(model):
        raise InputError(f"revision: {model} names one already")
    return f"{model}@{revision}" if revision else str(model)


def _local(name: str | Path) -> Path | None:
    """The folder that `name` means, or None if it is a hub id."""
    if "\0" in str(name):
        raise InputError(f"{name!r:.100} is not a path")
    # Unlike Path's methods, these do not raise for an unknown user or a name that is too long.
    path = Path(os.path.expanduser(name))
    if name and os.path.isdir(path):
        return path
    if os.path.isfile(path):
        raise InputError(f"{name} is a file; give the folder that holds the configuration and safetensors")
    if re.fullmatch(r"\w[\w.-]*", str(name)):
        return path
    if isinstance(name, Path) or not _HUB_ID.fullmatch(name):
        raise InputError(f"'{name}' is neither a folder nor a hub id such as Qwen/Qwen3-0.6B")
    return None


def _download_weights(model: str, cache: str | None, *forms: str) -> Path:
    """Fetches the first of the files `forms` that there is, unless the weights are in shards."""
    # Repositories often hold their weights twice, so the index decides which files to fetch.
    folder = _download(model, _SMALL_FILES, cache)
    if shards := sorted(set(read_config(folder / _INDEX).get("weight_map", {}).values())):
        return folder if all((folder / name).exists() for name in shards) else _download(model, shards, cache)
    for name in forms:
        if (folder / name).exists() or ((folder := _download(model, [name], cache)) / name).exists():
            return folder
    raise InputError(f"{model} has no {' or '.join(forms)}, and weights in other forms are not read")


def _download(name: str, files: list[str], cache: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download  # slow to import, and often not needed
    from huggingface_hub.utils.tqdm import tqdm

    class QuietWhenCached(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            options |= {"delay": 0.5, "leave": False}
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    repo, _, revision = name.partition("@")
    try:
        folder = snapshot_download(
            repo, revision=revision or None, allow_patterns=files, cache_dir=cache, tqdm_class=QuietWhenCached
        )
        return Path(folder)
    except errors.GatedRepoError:
        cause = f"it is gated; accept its terms at huggingface.co/{repo} and run `hf auth login`"
    except errors.RepositoryNotFoundError:
        cause = "the hub has no such repository; for a private one, run `hf auth login`"
    except errors.RevisionNotFoundError:
        cause = f"it has no revision '{revision}'"
    except errors.LocalEntryNotFoundError:
        cause = "it is not in the cache, and the hub cannot be reached or refuses it"
    except Exception as error:  # the hub's HTTP client, and so its errors, vary by version
        cause = str(error).partition("\n")[0]
    raise InputError(f"{name} is not a folder, and cannot be downloaded: {cause}")
