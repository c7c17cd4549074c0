from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    lora_routes: bool = False
    max_queue: int = 1024
    max_body_bytes: int = 8 << 20
    drain_seconds: int = 60
