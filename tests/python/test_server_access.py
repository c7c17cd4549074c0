"""Who reaches the server, and what one client can learn of another."""

import json
import os
import subprocess
import sys
from itertools import count

import pytest
from starlette.datastructures import Headers

from checkpoints import random_tokens
from servers import serve, wait_until
from vdcores.server.access import Access
from vdcores.server.errors import Refusal
from vdcores.server.settings import Settings

PAGE = "https://app.example"
ALICE, BOB = {"authorization": "Bearer alice"}, {"x-api-key": "bob"}
SEEDS = count()


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = [
        "--api-key",
        "alice",
        "bob",
        "--allowed-origins",
        f'["{PAGE}:443/"]',
        "--allowed-hosts",
        "LLM.lan",
    ]
    with serve(tiny_model, *flags) as server:
        yield server


@pytest.mark.parametrize(
    ("settings", "headers", "flag"),
    [
        ({}, {"host": "127.0.0.1:8000"}, None),
        ({}, {"host": "LOCALHOST.:9"}, None),
        ({}, {"host": "[::1]:8000"}, None),
        ({}, {}, None),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:8000"}, None),
        ({}, {"host": "localhost:8000", "origin": "http://localhost:3000"}, "--allowed-origins"),
        ({}, {"host": "localhost", "origin": "null"}, "--allowed-origins"),
        ({}, {"host": "other.example"}, "--allowed-hosts"),
        ({}, {"host": "localhost.other.example"}, "--allowed-hosts"),
        ({}, {"host": "other.example@localhost"}, "--allowed-hosts"),
        ({}, {"host": "0.0.0.0:8000"}, "--allowed-hosts"),
        ({}, {"host": "["}, "--allowed-hosts"),
        ({}, {"host": "other.example"} | ALICE, "--allowed-hosts"),
        ({"host": "::1"}, {"host": "other.example"}, "--allowed-hosts"),
        ({"allowed_hosts": ("*",)}, {"host": "other.example"}, None),
        ({"allowed_origins": ("*",)}, {"origin": PAGE}, None),
        ({"api_keys": ("alice",)}, {"host": "proxy.example"} | ALICE, None),
        ({"api_keys": ("carol",)}, {"host": "proxy.example"} | ALICE, "--allowed-hosts"),
        ({"api_keys": ("alice",)}, {"origin": PAGE} | ALICE, "--allowed-origins"),
        ({"host": "0.0.0.0"}, {"host": "gpu7:8000"}, None),
        ({"host": "0.0.0.0"}, {"host": "app.example", "origin": PAGE}, "--allowed-origins"),
        ({"host": "0.0.0.0", "allowed_hosts": ("gpu7",)}, {"host": "gpu8"}, "--allowed-hosts"),
        ({"host": "0.0.0.0", "allowed_hosts": ("gpu7",)}, {"host": "192.0.2.7:8000"}, None),
    ],
)
def test_origin_and_host(settings, headers, flag):
    access = Access(Settings("base", **{"host": "127.0.0.1"} | settings))
    if flag is None:
        assert access.check_sender(Headers(headers)) is None
    else:
        with pytest.raises(Refusal, match=flag):
            access.check_sender(Headers(headers))


def test_every_route_checks_the_sender(server):
    for path in ("/health", "/metrics", "/v1/models", "/nowhere"):
        assert server.call(path, None, {"origin": "https://other.example"})[0] == 403
        assert server.call(path, None, {"host": "other.example"})[0] == 403
    assert server.call("/health", None, {"host": "llm.lan:80"})[0] == 200
    assert server.call("/v1/models", None, {"host": "other.example"} | BOB)[0] == 200


def test_an_allowed_page_gets_cors(server):
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    with server.open("/v1/completions", None, {"origin": PAGE} | asks, "OPTIONS") as response:
        assert (response.status, response.getheader("access-control-allow-headers")) == (200, "authorization")
    for key, status in ((ALICE, 200), ({}, 401)):
        with server.open("/v1/completions", {"prompt": "a"}, {"origin": PAGE} | key) as response:
            assert (response.status, response.getheader("access-control-allow-origin")) == (status, PAGE)


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        ({}, {}, True),
        ({}, {"key": BOB}, False),
        ({"prompt_cache_key": "p"}, {"prompt_cache_key": "p", "key": BOB}, False),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {}, False),
        ({"cache_salt": "a", "prompt_cache_key": "p"}, {"cache_salt": "b", "prompt_cache_key": "p"}, False),
        ({"user": "a"}, {"user": "a"}, True),
        ({"user": "a"}, {"user": "b"}, False),
        ({"user": "a"}, {}, False),
        ({"user": "a"}, {"prompt_cache_key": "a"}, False),
        ({"user": "a", "safety_identifier": "x"}, {"user": "a", "safety_identifier": "y"}, False),
        ({"user": "a", "prompt_cache_key": ""}, {"user": "b", "prompt_cache_key": ""}, False),
        ({"user": "a", "prompt_cache_key": "p"}, {"safety_identifier": "b", "prompt_cache_key": "p"}, True),
        ({"user": "a", "prompt_cache_key": "p"}, {"user": "a", "prompt_cache_key": "q"}, False),
    ],
)
def test_the_cache_stays_with_its_client(first, second, shared, server):
    body = {"prompt": random_tokens(150, next(SEEDS)), "max_tokens": 1}

    def cached(key=ALICE, **options):
        usage = server.call("/v1/completions", body | options, key)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached(**first) == 0
    assert (cached(**second) > 0) == shared


def test_the_cache_stays_with_anthropics_end_user(server):
    def cached(user):
        body = {"messages": [{"role": "user", "content": "x" * 200}], "max_tokens": 1}
        reply = server.call("/v1/messages", body | {"metadata": {"user_id": user}}, BOB)[1]
        return reply["usage"]["cache_read_input_tokens"] > 0

    assert [cached(user) for user in "aba"] == [False, False, True]


def test_a_stored_response_is_private_to_its_key(server):
    body = {"input": "Hello", "max_output_tokens": 2}
    identity = server.call("/v1/responses", body, ALICE)[1]["id"]
    for key, status in ((BOB, 404), (ALICE, 200)):
        assert server.call("/v1/responses", body | {"previous_response_id": identity}, key)[0] == status
        for method in ("GET", "DELETE"):
            with server.open(f"/v1/responses/{identity}", None, key, method) as response:
                assert response.status == status
    assert server.call(f"/v1/responses/{identity}", None, ALICE)[0] == 404


def test_the_log_has_a_line_for_a_request_and_none_of_its_text(server):
    server.call("/v1/completions?token=hush", {"prompt": "hush", "user": "hush", "max_tokens": 7}, BOB)
    server.call("/v1/completions", {"prompt": "a", "temperature": "hush"}, BOB)
    server.call("/a%0Ab%1B")
    wait_until(lambda: " GET /a%0Ab%1B 404 " in server.log.read_text())
    *_, answered, refused, _ = server.log.read_text().splitlines()
    assert " POST /v1/completions 200 " in answered and " key=2 prompt=5 cached=0 generated=7" in answered
    assert " POST /v1/completions 400 " in refused
    assert not any(secret in server.log.read_text() for secret in ("hush", "alice", "bob"))


def test_the_version_needs_no_key(server):
    expected = subprocess.check_output([sys.executable, "-m", "vdcores", "--version"], text=True).strip()
    with server.open("/version") as response:
        assert json.load(response) == {"version": expected}


def test_the_images_empty_key_is_refused_unless_waived(tiny_model):
    env = os.environ | {"VDCORES_API_KEY": ""}
    command = [sys.executable, "-m", "vdcores", "serve", tiny_model]
    refused = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (refused.returncode, "--no-api-key" in refused.stderr) == (2, True)
    with serve(tiny_model, "--no-api-key", env=env) as server:
        assert server.call("/v1/models")[0] == 200
