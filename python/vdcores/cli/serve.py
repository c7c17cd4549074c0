"""Serve the model over OpenAI's HTTP API."""

import os
import resource
import signal
import socket
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from vdcores._core import InputError
from vdcores.cli.flags import add_engine_flags, load_model, model_options, positive
from vdcores.model import notice
from vdcores.server.settings import Settings


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", metavar="H", help="the address to listen on (%(default)s)")
    add("--port", type=int, default=8000, metavar="P", help="0 picks a free one (%(default)s)")
    add("--api-key", metavar="K", help="requires this bearer token (default: $VDCORES_API_KEY)")
    add("--served-model-name", metavar="N", help="the model's name in the API (default: --model)")
    add("--enable-lora-routes", action="store_true", help="lets clients load and unload adapters")
    for flag, default, text in (
        ("--max-queue", Settings.max_queue, "sequences that may wait for a place in the batch"),
        ("--max-body-bytes", Settings.max_body_bytes, "the largest request"),
        ("--drain-seconds", Settings.drain_seconds, "how long requests may go on after SIGTERM"),
    ):
        add(flag, type=positive, default=default, metavar="N", help=f"{text} (%(default)s)")
    add("--replicas", type=positive, metavar="N", help="runs N copies of the model on Ray Serve")
    add("--ray-address", metavar="A", help="the cluster (default: start one here)")
    add_engine_flags(parser)


def run(flags: Namespace) -> int:
    settings = Settings(
        model_name=flags.served_model_name or flags.model,
        api_key=os.environ.get("VDCORES_API_KEY") if flags.api_key is None else flags.api_key,
        lora_routes=flags.enable_lora_routes,
        max_queue=flags.max_queue,
        max_body_bytes=flags.max_body_bytes,
        drain_seconds=flags.drain_seconds,
    )
    if settings.api_key == "":
        raise InputError("the API key is empty; to serve without one, do not set it")
    if settings.model_name in dict(flags.lora):
        raise InputError(f"--lora: the name {settings.model_name} is the base model's")
    if flags.ray_address and not flags.replicas:
        raise InputError("--ray-address needs --replicas")
    _allow_many_files()
    with _listen(flags.host, flags.port) as listener:  # before the model, which is slow to load
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        announce = partial(notice, f"Serving {settings.model_name} at {url}")
        if flags.replicas:
            listener.close()
            _serve_replicas(flags, settings, port, announce)
        else:
            _serve(flags, settings, listener, announce)
    return 0


def _allow_many_files() -> None:
    """Each connection and each adapter is an open file, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on --host {host} --port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token leaves at once
    return listener


def _serve(
    flags: Namespace, settings: Settings, listener: socket.socket, announce: Callable[[], None]
) -> None:
    from vdcores.server import app, standalone

    server = app.Server(load_model(flags), settings)
    standalone.run(server, listener, settings.drain_seconds, announce)


def _serve_replicas(flags: Namespace, settings: Settings, port: int, announce: Callable[[], None]) -> None:
    if settings.lora_routes:
        raise InputError("--enable-lora-routes would reach one of the --replicas only; use --lora")
    # Ray reads these on import. It reports no usage, and a cluster of our own stays on loopback.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = flags.ray_address or "local"
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    try:
        from vdcores.server import replicas
    except ImportError as error:
        raise InputError(f"--replicas needs the ray extra: `pip install '.[ray]'` ({error})") from None
    with replicas.cluster(address, flags.host, port):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has set its own
        replicas.deploy(flags.model, model_options(flags), settings, flags.replicas)
        announce()
        replicas.wait_for_interrupt()
