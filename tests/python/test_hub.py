"""Models and adapters by hub id, from a hub that is a dictionary of folders."""

import json
import shutil
import sys

import pytest
import safetensors.torch
import torch
from huggingface_hub import errors

from comparisons import greedy
from vdcores import LLM, InputError, SamplingParams
from vdcores.cli import main
from vdcores.hub import resolve_model

INDEX = "model.safetensors.index.json"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Maps a repository and a revision to its folder, or to the error of asking for it."""
    repositories = {}

    def snapshot_download(repo, revision, allow_patterns, cache_dir, **_):
        source = repositories[repo, revision]
        if isinstance(source, Exception):
            raise source
        snapshot = tmp_path / (cache_dir or "cache") / repo / (revision or "main")
        snapshot.mkdir(parents=True, exist_ok=True)
        for file in (file for pattern in allow_patterns for file in source.glob(pattern)):
            (copy := snapshot / file.relative_to(source)).parent.mkdir(exist_ok=True)
            if not copy.exists():
                shutil.copy(file, copy)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    return repositories


def folder_of(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def test_a_model_is_a_folder_or_a_hub_id(tmp_path):
    assert resolve_model(str(tmp_path)) == tmp_path
    with pytest.raises(InputError, match="neither a folder nor a hub id"):
        resolve_model(str(tmp_path / "missing"))
    (tmp_path / "model.gguf").touch()
    with pytest.raises(InputError, match="is a file"):
        resolve_model(str(tmp_path / "model.gguf"))


def test_an_adapter_by_hub_id_computes_what_its_folder_does(hub, tiny_model, tiny_adapter, tmp_path):
    hub["owner/base", None] = tiny_model
    hub["owner/tuned", "v2"] = tiny_adapter
    pickled = {"adapter_config.json": '{"peft_type": "LORA"}', "adapter_model.bin": ""}
    hub["owner/tuned", None] = folder_of(tmp_path / "pickled", pickled)

    llm = LLM("owner/base", device="cpu", adapters={"hub": "owner/tuned@v2", "folder": tiny_adapter})
    with pytest.raises(InputError, match=r"owner/tuned has no adapter_model\.safetensors; \.bin"):
        llm.load_adapter("pickled", "owner/tuned")
    # One at a time: in a batch, the timing of the adapters' copies decides how each step rounds.
    results = [llm.generate("one two three", greedy(12), adapter=name)[0] for name in (None, "hub", "folder")]
    base, by_id, by_folder = (result.outputs[0].token_ids for result in results)
    assert by_id == by_folder != base


def test_a_revision_a_folder_for_downloads_and_another_tokenizer(hub, tiny_model, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    folder_of(other / "additional_chat_templates", {"default.jinja": "{{ messages[0].content }}!"})
    hub["owner/base", "v1"], hub["owner/other", None] = tiny_model, other
    llm = LLM(
        "owner/base", device="cpu", revision="v1", tokenizer="owner/other", download_dir=tmp_path / "own"
    )
    assert llm.chat([{"role": "user", "content": "a"}], SamplingParams(max_tokens=1))[0].prompt == "a!"
    assert [file.parent.name for file in (tmp_path / "own").rglob("*.safetensors")] == ["v1"]


@pytest.mark.parametrize(
    "command", ["inspect", "trace --device cpu", "bench --device cpu --context 16 --steps 2 --repeats 1"]
)
def test_the_tools_take_a_draft_by_its_hub_id(command, hub, tiny_model, tmp_path):
    hub["owner/draft", "v1"] = tiny_model
    draft = json.dumps({"model": "owner/draft", "revision": "v1"})
    assert main([*command.split(), "--model", str(tiny_model), "--speculative-config", draft]) == 0
    assert (tmp_path / "cache" / "owner/draft" / "v1" / "model.safetensors").exists()


def test_a_pickled_draft_drafts_as_its_safetensors_do(hub, tiny_model, tmp_path):
    pickled = folder_of(tmp_path / "pickled", {"config.json": (tiny_model / "config.json").read_text()})
    torch.save(safetensors.torch.load_file(tiny_model / "model.safetensors"), pickled / "pytorch_model.bin")
    hub["owner/pickled", None] = pickled

    def accepted(draft):
        llm = LLM(tiny_model, device="cpu", speculative_config={"model": draft}, deterministic=True)
        llm._model.engine._draft_in_full()
        return llm.generate("one two", greedy(12))[0].outputs[0].accepted_tokens

    assert accepted("owner/pickled") == accepted(pickled) == accepted(tiny_model) > 0


def test_a_pickled_draft_may_hold_only_tensors(tiny_model, tmp_path, monkeypatch):
    draft = {"model": folder_of(tmp_path / "pickled", {"config.json": "{}"})}
    torch.save({"weight": SamplingParams()}, draft["model"] / "pytorch_model.bin")
    with pytest.raises(InputError, match="holds something other than named tensors"):
        LLM(tiny_model, device="cpu", speculative_config=draft)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="pip install 'torch"):
        LLM(tiny_model, device="cpu", speculative_config=draft)


def test_compile_fetches_no_weights(hub, tiny_model, tmp_path, capfd):
    hub["owner/base", "v1"] = tiny_model
    assert main(["compile", "--model", "owner/base", "--revision", "v1", "--device", "cpu"]) == 2
    assert "the CPU has no kernels" in capfd.readouterr().err
    assert [file.name for file in (tmp_path / "cache").rglob("*.*")] == ["config.json"]


def test_only_the_weights_that_the_index_names_are_fetched(hub, tmp_path):
    index = json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"}})
    wanted = {INDEX: index, "config.json": "{}", "1.safetensors": "", "2.safetensors": ""}
    hub["owner/twice", None] = folder_of(tmp_path / "twice", wanted | {"model.safetensors": ""})
    assert {file.name for file in resolve_model("owner/twice").iterdir()} == set(wanted)

    hub["owner/old", None] = folder_of(tmp_path / "old", {"config.json": "{}", "pytorch_model.bin": ""})
    with pytest.raises(InputError, match=r"owner/old has no model\.safetensors"):
        resolve_model("owner/old")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (errors.GatedRepoError, "it is gated"),
        (errors.RepositoryNotFoundError, "no such repository"),
        (errors.RevisionNotFoundError, "no revision 'v9'"),
        (errors.LocalEntryNotFoundError, "not in the cache"),
        (ConnectionError, "downloaded: first line$"),
    ],
)
def test_a_failed_download_says_why(hub, kind, cause):
    # Without __init__, whose arguments vary by the hub's version.
    hub["owner/model", "v9"] = kind.__new__(kind)
    hub["owner/model", "v9"].args = ("first line\nsecond line",)
    with pytest.raises(InputError, match=f"owner/model@v9 .*{cause}"):
        resolve_model("owner/model@v9")
