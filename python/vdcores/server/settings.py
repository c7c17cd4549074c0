"""A server's settings, and the reading of the host names among them."""

from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from urllib.parse import urlsplit


@dataclass(frozen=True)
class Settings:
    model_name: str
    other_names: tuple[str, ...] = ()  # of the base model
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    host: str | None = None  # the address that is listened on, if any
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    lora_routes: bool = False
    log_requests: bool = True
    max_queue: int = 1024
    max_body_bytes: int = 8 << 20
    max_stored_bytes: int = 256 << 20
    client_timeout_seconds: int = 30
    drain_seconds: int = 60


def address_of(name: str) -> IPv4Address | IPv6Address | None:
    with suppress(ValueError):
        return ip_address(name)
    return None


def is_loopback(name: str) -> bool:
    if address := address_of(name):
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback
    return name == "localhost" or name.endswith(".localhost")


def host_name(authority: str) -> str:
    """Without its port, brackets and final dot. Empty if it is malformed."""
    with suppress(ValueError):
        if (parts := urlsplit(f"//{authority}")).netloc == authority and "@" not in authority:
            return (parts.hostname or "").removesuffix(".")
    return ""
