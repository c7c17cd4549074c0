"""Copies of the server behind one endpoint, on Ray Serve."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from starlette.types import ASGIApp

from vdcores._core import InputError
from vdcores.model import Model
from vdcores.server.app import Server
from vdcores.server.settings import Settings


class Replica:
    def __init__(self, model: str, options: dict[str, Any], settings: Settings) -> None:
        self._server = Server(Model(model, **options), settings)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._server.app

    async def check_health(self) -> None:
        """Ray replaces a replica when this raises."""
        await self._server.check_health()


@contextmanager
def cluster(address: str) -> Iterator[None]:
    """Joins the cluster at `address`, or starts one for "local"."""
    try:
        ray.init(address, include_dashboard=False if address == "local" else None)
    except ConnectionError as error:
        raise InputError(f"--ray-address {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def running_address() -> tuple[str, int, str] | None:
    """The host, port and root path of the cluster's Serve. One that runs already ignores ours."""
    if not (client := _get_global_client(raise_if_no_controller_running=False)):
        return None
    details = client.get_serve_details()
    for name, application in details["applications"].items():
        if application.get("route_prefix") == "/":
            raise InputError(f"the cluster's Serve has an application at / already: {name}")
    if details.get("proxy_location") == "Disabled":
        raise InputError("the cluster's Serve was started without HTTP proxies")
    http = client.http_config
    return str(http.host), http.port, http.root_path


@contextmanager
def new_serve(host: str, port: int) -> Iterator[None]:
    """Starts Serve, and stops it again unless others have come to use it."""
    serve.start(http_options={"host": host, "port": port})
    try:
        yield
    finally:
        if not serve.status().applications:
            serve.shutdown()  # type: ignore[no-untyped-call]


@contextmanager
def deployed(model: str, options: dict[str, Any], settings: Settings, count: int) -> Iterator[None]:
    """Gives each replica a GPU of its own, unless the device is the CPU or the cluster has none."""
    gpus, device = int(ray.cluster_resources().get("GPU", 0)), options.get("device", "auto")
    on_gpu = device.startswith("cuda") or (device == "auto" and gpus > 0)
    if on_gpu and gpus < count:
        raise InputError(f"--replicas {count} needs as many GPUs, and the cluster has {gpus}")
    deployment = serve.deployment(
        serve.ingress()(Replica),
        num_replicas=count,
        ray_actor_options={"num_gpus": int(on_gpu), "num_cpus": 0},
        max_ongoing_requests=2 * settings.max_queue + 256,  # a replica answers 429 before this
        max_constructor_retry_count=1,
        graceful_shutdown_timeout_s=settings.drain_seconds,
        logging_config={"enable_access_log": False},
    )
    name = f"vdcores-{uuid.uuid4().hex[:12]}"  # Serve replaces an application of the same name
    try:
        try:
            serve.run(deployment.bind(model, options, settings), name=name)
        except (RuntimeError, RayServeException) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise InputError(f"the replicas did not start: {cause}") from None
        yield
    finally:
        serve.delete(name)  # waits for the replicas to drain


def wait_for_interrupt() -> None:
    try:
        while True:
            time.sleep(3600)
    except KeyboardInterrupt:
        return
