"""How a server ends: draining after a signal, and after its engine has failed."""

import json
from contextlib import ExitStack

from servers import completion, events, serve, wait_until
from vdcores import DeviceError
from vdcores.model import Model
from vdcores.server.settings import Settings

CHAT = "/v1/chat/completions"


def test_a_full_queue_is_refused_and_sigterm_drains(real_model):
    with serve(real_model, "--max-num-seqs", "1", "--max-queue", "1") as server, ExitStack() as stack:
        assert server.call("/v1/completions", completion(1, n=3))[0] == 400  # no wait would help
        blocker = stack.enter_context(ExitStack())
        blocker.enter_context(server.open("/v1/completions", completion(4000)))
        queued = stack.enter_context(server.open("/v1/completions", completion(20)))
        assert server.call("/v1/completions", completion(1))[0] == 429
        server.process.terminate()
        blocker.close()
        assert len(events(queued)) == 20
        server.process.wait(60)


def test_requests_that_outlast_the_drain_get_an_error(real_model):
    with (
        serve(real_model, "--drain-seconds", "1") as server,
        server.connect() as plain,
        server.connect() as silent,
    ):
        silent.request("POST", CHAT, "{", {"content-length": "100"})
        plain.request("POST", "/v1/completions", json.dumps(completion(8000, stream=False)))
        with server.open("/v1/completions", completion(8000)) as streamed:
            wait_until(lambda: server.metric("vdcores_sequences_running") == 2)
            server.process.terminate()
            assert "shut down" in events(streamed)[-1]["error"]["message"]
        assert "shut down" in json.load(plain.getresponse())["error"]["message"]
        server.process.wait(60)


def test_health_tells_of_an_engine_that_has_failed(tiny_model):
    from starlette.testclient import TestClient

    from vdcores.server.app import Server

    class Failing:
        def __getattr__(self, name):
            return getattr(engine, name)

        def step(self):
            raise DeviceError("the card fell off the bus")

    model = Model(tiny_model, device="cpu")
    engine, model.engine = model.engine, Failing()
    with TestClient(Server(model, Settings("base")).app) as http:
        assert http.get("/health").status_code == 200
        assert "fell off the bus" in http.post("/v1/completions", json=completion(5)).text
        assert http.get("/health").status_code == 503
        assert http.post("/v1/completions", json=completion(5)).status_code == 500
