"""What the operator chooses about the server, as opposed to the model."""

import math
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Settings:
    model_name: str
    any_model_name: bool  # whether a request that names another model is answered all the same
    api_key: str | None = field(repr=False)
    max_body_bytes: int
    capacity: int  # sequences in the server at once, running or waiting
    drain_seconds: float
    stuck_seconds: float = 120  # a step that takes longer fails the health check

    def __post_init__(self) -> None:
        if self.api_key == "":
            raise ValueError("the API key is empty")
        if not math.isfinite(self.drain_seconds):
            raise ValueError(f"--drain-seconds must be finite, not {self.drain_seconds}")
