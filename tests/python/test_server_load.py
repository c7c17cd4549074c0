"""One client cannot hold up the others, or hold much of the server. bench/stalls.py has the times."""

import asyncio
import json
import socket
import threading
import time
from contextlib import AsyncExitStack, ExitStack

import pytest
from starlette.requests import Request

from servers import completion, events, serve, wait_until
from vdcores import sandbox
from vdcores.server.calls import Lanes
from vdcores.server.encoding import Raw, RawList, fragments
from vdcores.server.errors import Refusal
from vdcores.server.lobby import Lobby
from vdcores.server.store import Store, Stored
from vdcores.server.transport import Bodies
from vdcores.streams import fair_share

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
USER = [{"role": "user", "content": "Hello"}]
OPTIONAL = {"type": "object", "properties": {f"p{i}": {} for i in range(9000)}}
COSTLY = {
    "type": "object",
    "properties": {"a": {"type": "integer", "multipleOf": 999_983}},
    "required": ["a"],
}
GENERATED = 'vdcores_tokens_total{kind="generated"}'


@pytest.fixture(scope="module")
def server(tiny_model):
    with serve(tiny_model, "--max-num-seqs", "16") as server:
        yield server


@pytest.fixture(scope="module")
def impatient_server(tiny_model):
    with serve(tiny_model, "--client-timeout-seconds", "1") as server:
        yield server


def unread(server, body):
    """A connection whose client has little room for the reply."""
    closer = server.connect()
    connection = closer.thing
    connection.sock = socket.socket()
    connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
    connection.sock.settimeout(120)
    connection.sock.connect(("127.0.0.1", server.port))
    connection.request("POST", CHAT, json.dumps(body))
    return closer


def wide(n, max_tokens):
    body = {"messages": USER, "logprobs": True, "top_logprobs": 20, "ignore_eos": True, "stream": True}
    return body | {"n": n, "max_tokens": max_tokens}


@pytest.mark.parametrize(
    ("demands", "places", "share"),
    [
        ([128], 32, 32),
        ([128, 1], 32, 31),
        ([128, 128, 2], 32, 15),
        ([4, 4], 32, 4),
        ([9] * 40, 32, 1),
        ([], 8, 0),
    ],
)
def test_fair_share(demands, places, share):
    assert fair_share(demands, places) == share


def test_a_small_request_passes_a_wide_one(server):
    before = server.metric(GENERATED)
    with server.connect() as connection:
        connection.request("POST", COMPLETIONS, json.dumps(completion(1000, n=128, stream=False)))
        wait_until(lambda: server.metric("vdcores_sequences_running") == 16)
        assert server.call(COMPLETIONS, completion(3, stream=False))[0] == 200
    wait_until(server.is_idle)
    assert server.metric(GENERATED) - before < 64 * 1000  # in order of arrival, it would be 112,000


def test_a_stream_that_is_not_read_pauses_and_loses_nothing(server):
    def is_paused():
        names = ("sequences_waiting", "sequences_running", "kv_pages_used")
        return [server.metric(f"vdcores_{name}") for name in names] == [16, 0, 0]

    with unread(server, wide(16, 500)) as connection:
        response = connection.getresponse()
        wait_until(lambda: time.sleep(0.1) or (is_paused() and (time.sleep(0.1) or is_paused())))
        assert server.call(COMPLETIONS, completion(3, stream=False))[0] == 200
        choices = [event["choices"][0] for event in events(response)]
    for index in range(16):
        reasons = [choice["finish_reason"] for choice in choices if choice["index"] == index]
        assert reasons == [None] * 500 + ["length"]


def test_clients_that_keep_the_server_waiting_are_dropped(impatient_server):
    server = impatient_server
    starts = [
        b"",
        b"POST /v1/comp",
        b"POST /tokenize HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9\r\n\r\n{",
    ]
    with unread(server, wide(32, 900)):
        sockets = [socket.create_connection(("127.0.0.1", server.port), timeout=60) for _ in starts]
        for connection, start in zip(sockets, starts, strict=True):
            connection.sendall(start)
        for connection in sockets:
            with connection:
                assert connection.recv(1) == b""
        wait_until(lambda: server.metric('vdcores_replies_total{finish_reason="cancelled"}') == 32)
    wait_until(server.is_idle)


def test_clients_that_leave_cost_a_line_each(server):
    before = len(server.log.read_text())
    for _ in range(5):
        with server.open(CHAT, wide(8, 900)) as response:
            response.read(20_000)
    wait_until(lambda: server.log.read_text()[before:].count("client=left") == 5)
    assert len(server.log.read_text()[before:].splitlines()) == 5


@pytest.mark.parametrize(("schema", "cause"), [(OPTIONAL, "1000 optional"), (COSTLY, "0.4 seconds")])
def test_a_costly_schema_is_refused(schema, cause, server):
    body = {"messages": USER, "max_tokens": 1}
    status, reply = server.call(CHAT, body | {"structured_outputs": {"json": schema}})
    assert (status, cause in reply["error"]["message"]) == (400, True)


def test_a_costly_tool_is_refused_only_if_it_is_strict(server):
    for strict, status in ((False, 200), (True, 400)):
        tools = [{"type": "function", "function": {"name": "f", "parameters": COSTLY, "strict": strict}}]
        assert server.call(CHAT, {"messages": USER, "max_tokens": 1, "tools": tools})[0] == status


def test_an_object_of_many_optional_properties_is_enforced(server):
    properties = {f"p{i}": {"const": 1} for i in range(700)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    body = {"prompt": "a", "max_tokens": 30, "n": 4, "seed": 0, "structured_outputs": {"json": schema}}
    status, reply = server.call(COMPLETIONS, body)
    assert status == 200 and all(choice["text"].startswith(('{"p', "{}")) for choice in reply["choices"])


def test_a_job_is_ended_when_its_client_leaves():
    started, ended, causes = threading.Event(), threading.Event(), []

    def endless():
        started.set()
        try:
            sandbox.run("render", 100, "{{ 9 ** (9 ** 9) }}", {}, "[]", "null")
        except sandbox.LimitError as error:
            causes.append(str(error))
        ended.set()

    async def leave():
        task = asyncio.create_task(Lanes().run(True, endless))
        await asyncio.to_thread(started.wait)
        await asyncio.sleep(0.1)
        task.cancel()

    asyncio.run(leave())
    assert ended.wait(60) and "ran for more" not in causes[0]


def test_the_longest_silent_connection_makes_room():
    async def crowd():
        with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
            lobby = Lobby(listener, asyncio.Protocol, timeout=100, room=2)
            clients = [
                stack.enter_context(socket.create_connection(listener.getsockname(), 60)) for _ in range(3)
            ]
            assert await asyncio.to_thread(clients[0].recv, 1) == b""
            for client in clients[1:]:
                client.setblocking(False)
                with pytest.raises(BlockingIOError):
                    client.recv(1)
            lobby.close()

    asyncio.run(crowd())


def test_large_bodies_are_bounded_together_and_small_ones_pass():
    bodies = Bodies(100_000)

    def read(size):
        async def receive():
            return {"type": "http.request", "body": b" " * size}

        return bodies.read(Request({"type": "http", "headers": []}, receive))

    async def fill():
        for _ in range(2):  # the room comes back
            async with AsyncExitStack() as stack:
                for size in [100_000] * 32 + [1000]:
                    await stack.enter_async_context(read(size))
                with pytest.raises(Refusal, match="too many large requests"):
                    await stack.enter_async_context(read(100_000))

    asyncio.run(fill())


def test_json_in_fragments_keeps_raw_digits():
    value = {"a": [Raw('{"sum": 1.000000000000000001}'), "\ud800"], "b": RawList(["1"] * 600), "c": RawList()}
    text = "".join(fragments(value))
    assert "1.000000000000000001" in text
    assert json.loads(text) == {"a": [{"sum": 1.0}, "\ud800"], "b": [1] * 600, "c": []}


def test_the_store_is_bounded_for_each_key():
    entry = Stored("i" * 1000, "r" * 1000)
    store = Store(2 * 3 * entry.size, keys=2)
    store.put("bob", "kept", entry)
    for identity in "abc":
        store.put("alice", identity, entry)
    store.get("alice", "a")
    store.put("alice", "d", entry)
    store.put("alice", "huge", Stored("i" * 10_000, ""))
    for identity in ("b", "huge", "kept"):
        with pytest.raises(Refusal, match="not found"):
            store.get("alice", identity)
    assert [store.get("alice", identity) for identity in "acd"] == [store.get("bob", "kept")] * 3
