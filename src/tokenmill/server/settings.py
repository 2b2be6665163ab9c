"""What the operator chooses about the server, as opposed to the model."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from .. import limits


@dataclass(frozen=True, kw_only=True)
class Settings:
    any_model_name: bool = True  # whether the only model answers a request that names another
    max_models: int | None = None  # that are loaded at once
    log_level: str = "info"
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_origins: Sequence[str] = ()
    allowed_hosts: Sequence[str] = ()
    max_body_bytes: int = limits.BODY_BYTES
    max_sequences: int
    max_queue: int
    drain_seconds: float = 0
    stuck_seconds: float = 120  # a step that takes longer fails the health check

    def __post_init__(self) -> None:
        if not all(key.strip() for key in self.api_keys):
            raise ValueError("the API key is empty")
        if not math.isfinite(self.drain_seconds):
            raise ValueError(f"--drain-seconds must be finite, not {self.drain_seconds}")
        for origin in self.allowed_origins:
            if not re.fullmatch(r"\*|null|[A-Za-z][\w+.-]*://[^\s/*?#@,]+/?", origin):
                raise ValueError(f"--allow-origin takes *, or one origin such as http://localhost:3000, not {origin!r}")
        for host in self.allowed_hosts:
            if not re.fullmatch(r"\*|[\w.-]+", host):
                raise ValueError(f"--allow-host takes *, or one host name without a scheme or a port, not {host!r}")
        # A browser writes them in lower case, and without the slash that its address bar shows.
        object.__setattr__(self, "allowed_origins", [one.lower().removesuffix("/") for one in self.allowed_origins])
        object.__setattr__(self, "allowed_hosts", [one.lower() for one in self.allowed_hosts])
