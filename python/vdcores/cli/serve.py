"""Serve the model over OpenAI's and Anthropic's HTTP APIs."""

import json
import os
import resource
import signal
import socket
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from contextlib import ExitStack, suppress
from dataclasses import replace
from urllib.parse import urlsplit

from vdcores._core import InputError
from vdcores.cli.flags import add_engine_flags, load_model, model_options, positive
from vdcores.server.settings import Settings, host_name, is_loopback
from vdcores.terminal import notice

_HOST, _PORT = "127.0.0.1", 8000
_LIMITS = {
    "max_queue": "sequences that may wait for a place in the batch",
    "max_body_bytes": "the largest request",
    "max_stored_bytes": "what is kept for previous_response_id",
    "client_timeout_seconds": "how long a client may keep the server waiting",
    "drain_seconds": "how long requests may go on after SIGTERM",
}
# vLLM's names for the formats that are read here. The chat template says which of them a model writes.
_TOOL_PARSERS = ["hermes", "llama3_json", "mistral", "openai", "qwen3_coder", "qwen3_xml", "gemma4"]
_TOOL_PARSERS += ["phi4_mini_json"]
_REASONING_PARSERS = ["qwen3", "deepseek_r1", "openai_gptoss", "gemma4", "mistral"]


def _entries(text: str) -> list[str]:
    """Separated by commas, or a list in JSON as vLLM takes it."""
    with suppress(ValueError):
        if isinstance(entries := json.loads(text), list):
            return [str(entry) for entry in entries]
    return [entry.strip() for entry in text.split(",")]


def _origins(text: str) -> list[str]:
    """As a browser writes them."""
    origins = []
    for entry in _entries(text):
        parts = urlsplit(entry.lower())
        if entry != "*" and not (
            parts.scheme and parts.netloc and parts.path in ("", "/") and "*" not in entry
        ):
            raise ArgumentTypeError(f"'{entry}' is not * or an origin such as http://localhost:3000")
        authority = parts.netloc.removesuffix({"http": ":80", "https": ":443"}.get(parts.scheme, ""))
        origins.append(entry if entry == "*" else f"{parts.scheme}://{authority}")
    return origins


def _hosts(text: str) -> list[str]:
    names = [host_name(entry) for entry in _entries(text)]
    if any(not name or ("*" in name and name != "*") for name in names):
        raise ArgumentTypeError(f"'{text}' is not * or a name such as llm.example.com")
    return names


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--host", metavar="H", help=f"the address to listen on ({_HOST})")
    add("--port", type=int, metavar="P", help=f"0 picks a free one ({_PORT})")
    keys = parser.add_mutually_exclusive_group().add_argument
    keys(
        "--api-key", nargs="+", action="extend", metavar="K", help="requires one (default: $VDCORES_API_KEY)"
    )
    keys("--no-api-key", action="store_true", help="requires none, whatever $VDCORES_API_KEY says")
    for flag, kind, text in (
        ("--allowed-origins", _origins, "web pages that may use the server, or *"),
        ("--allowed-hosts", _hosts, "names that the server answers to besides localhost, or *"),
    ):
        add(flag, type=kind, nargs="+", action="extend", default=[], metavar=flag[10].upper(), help=text)
    add("--served-model-name", nargs="+", metavar="N", help="the model's names in the API (default: MODEL)")
    add("--enable-lora-routes", action="store_true", help="lets clients load and unload adapters")
    add("--enable-log-requests", action=BooleanOptionalAction, default=True, help="a line each (the default)")
    quiet = ("--disable-log-requests", "--disable-uvicorn-access-log")
    add(*quiet, dest="enable_log_requests", action="store_false", help="the same as the last")
    for name, text in _LIMITS.items():
        flag, default = "--" + name.replace("_", "-"), getattr(Settings, name)
        add(flag, type=positive, default=default, metavar="N", help=f"{text} (%(default)s)")
    add("--replicas", type=positive, metavar="N", help="runs N copies of the model on Ray Serve")
    add("--ray-address", metavar="A", help="the cluster (default: start one here)")
    add_engine_flags(parser)

    add = parser.add_argument_group("vLLM's flags for what this server always does").add_argument
    for flag in ("--enable-auto-tool-choice", "--enable-prompt-tokens-details"):
        add(flag, action="store_true")
    add("--tool-call-parser", choices=_TOOL_PARSERS)
    add("--reasoning-parser", choices=_REASONING_PARSERS)
    add(
        "--uvicorn-log-level",
        choices=["info", "warning", "error", "critical"],
        help="above info, no request log",
    )


def _api_keys(flags: Namespace) -> tuple[str, ...]:
    keys = flags.api_key or [os.environ.get("VDCORES_API_KEY")]
    if flags.no_api_key or keys == [None]:
        return ()
    if not all(key.strip() for key in keys):
        raise InputError("the API key is empty; give --api-key or VDCORES_API_KEY, or else --no-api-key")
    return tuple(dict.fromkeys(key.strip() for key in keys))


def run(flags: Namespace) -> int:
    names = list(dict.fromkeys(filter(None, flags.served_model_name or ()))) or [flags.model]
    settings = Settings(
        model_name=names[0],
        other_names=tuple(names[1:]),
        api_keys=_api_keys(flags),
        allowed_hosts=tuple(name for names in flags.allowed_hosts for name in names),
        allowed_origins=tuple(origin for origins in flags.allowed_origins for origin in origins),
        lora_routes=flags.enable_lora_routes,
        log_requests=flags.enable_log_requests and flags.uvicorn_log_level in (None, "info"),
        **{name: getattr(flags, name) for name in _LIMITS},
    )
    if clash := dict(flags.lora).keys() & names:
        raise InputError(f"--lora: the name {min(clash)} is the base model's")
    if flags.ray_address and not flags.replicas:
        raise InputError("--ray-address needs --replicas")
    flags.enable_lora = flags.enable_lora or flags.enable_lora_routes or None
    _allow_many_files()
    (_serve_replicas if flags.replicas else _serve)(flags, settings)
    return 0


def _allow_many_files() -> None:
    """Each connection and each adapter is an open file, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _listen(flags: Namespace) -> socket.socket:
    host, port = _HOST if flags.host is None else flags.host, _PORT if flags.port is None else flags.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on --host {host} --port {port}: {error}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token leaves at once
    return listener


def _listening_on(host: str, flags: Namespace, settings: Settings) -> Settings:
    """A name that was given for a loopback address, such as the machine's own, is not foreign."""
    own = (host_name(flags.host),) if flags.host and is_loopback(host) and host_name(flags.host) else ()
    return replace(settings, host=host, allowed_hosts=settings.allowed_hosts + own)


def _announce(settings: Settings, host: str, port: int, root: str = "") -> None:
    notice(f"Serving {settings.model_name} at http://{f'[{host}]' if ':' in host else host}:{port}{root}/v1")


def _serve(flags: Namespace, settings: Settings) -> None:
    with _listen(flags) as listener:  # before the model, which is slow to load
        from vdcores.server import app, standalone

        host, port = listener.getsockname()[:2]
        settings = _listening_on(host, flags, settings)
        server = app.Server(load_model(flags), settings)
        standalone.run(server, listener, settings, lambda: _announce(settings, host, port))


def _check_running_address(flags: Namespace, host: str, port: int) -> None:
    """Nobody is served more widely, or elsewhere, than they asked."""
    host_fits = flags.host == host or (is_loopback(flags.host or _HOST) and is_loopback(host))
    if not host_fits or flags.port not in (None, 0, port):
        raise InputError(f"the cluster's Serve runs already, at --host {host} --port {port}; give those")


def _free_address(flags: Namespace) -> tuple[str, int, str]:
    with _listen(flags) as listener:
        host, port = listener.getsockname()[:2]
    return host, port, ""


def _serve_replicas(flags: Namespace, settings: Settings) -> None:
    if settings.lora_routes:
        raise InputError("--enable-lora-routes would reach one of the --replicas only; use --lora")
    if flags.replicas > 1:  # the next request would reach another replica
        settings = replace(settings, max_stored_bytes=0)
    # Ray reads these on import. It reports no usage, and a cluster of our own stays on loopback.
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = flags.ray_address or "local"
    if address == "local":
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        _free_address(flags)  # before Ray, which is slow to start
    options = model_options(flags)
    try:
        from vdcores.server import replicas
    except ImportError as error:
        raise InputError(f"--replicas needs the ray extra: `pip install '.[ray]'` ({error})") from None
    with replicas.cluster(address), ExitStack() as stack:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # after Ray has set its own
        running = replicas.running_address()
        host, port, root = running or _free_address(flags)
        if running:
            _check_running_address(flags, host, port)
        else:
            stack.enter_context(replicas.new_serve(host, port))
        with replicas.deployed(flags.model, options, _listening_on(host, flags, settings), flags.replicas):
            _announce(settings, host, port, root)
            replicas.wait_for_interrupt()
