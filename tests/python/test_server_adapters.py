"""Adapters on a server: at its start, and through its routes."""

import resource
import shutil

import pytest

from servers import serve

openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions


def test_a_key_and_adapter_routes(tiny_model, tiny_adapter):
    key, tuned = {"authorization": "Bearer secret"}, {"lora_name": "tuned"}
    with serve(tiny_model, "--api-key", "secret", "--enable-lora-routes") as server:
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()
        assert server.call("/tokenize", {"prompt": "a"})[0] == 401
        assert server.call("/health")[0] == 200

        load, client = "/v1/load_lora_adapter", server.client("secret")
        for path in (str(tiny_model), "~no-such-user/a", "~\0/a", "a" * 5000):
            assert server.call(load, tuned | {"lora_path": path}, key)[0] == 400
        assert server.call(load, tuned | {"lora_path": str(tiny_adapter), "typo": 1}, key)[0] == 400
        assert server.call(load, tuned | {"lora_path": str(tiny_adapter)}, key)[0] == 200
        names = [model.id for model in client.models.list()]
        replies = [client.completions.create(model=name, prompt="the") for name in names]
        assert names == ["base", "tuned"]
        assert replies[0].choices[0].text != replies[1].choices[0].text
        assert server.call("/v1/unload_lora_adapter", tuned, key)[0] == 200
        with pytest.raises(openai.NotFoundError):
            client.completions.create(model="tuned", prompt="the")


def test_an_adapter_that_was_rewritten_is_the_servers_fault(tiny_model, tiny_adapter, tmp_path):
    folder = shutil.copytree(tiny_adapter, tmp_path / "tuned")
    with serve(tiny_model, "--lora", f"tuned={folder}") as server:
        (folder / "adapter_model.safetensors").write_bytes(b"")
        status, body = server.call("/v1/completions", {"model": "tuned", "prompt": "a"})
        assert (status, "has changed" in body["error"]["message"]) == (500, True)
        assert server.call("/v1/completions", {"prompt": "a"})[0] == 200


def test_more_adapters_than_the_soft_limit_of_open_files(tiny_model, tiny_adapter):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, limits[1]))
    try:
        with serve(tiny_model, *(f"--lora={name}={tiny_adapter}" for name in range(200))) as server:
            assert server.call("/v1/completions", {"model": "199", "prompt": "a"})[0] == 200
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
