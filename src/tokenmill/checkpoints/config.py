"""A JSON file of settings, whose faults are reported by file and key."""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

_REQUIRED: Any = object()


class Config:
    """A key that holds null counts as absent."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin, self._given = origin, values

    @classmethod
    def read(cls, file: Path, *, optional: bool = False) -> "Config":
        if not file.is_file():
            if optional:
                return cls({}, str(file))
            raise FileNotFoundError(f"{file} is missing")
        try:
            values = json.loads(file.read_bytes())  # from bytes, so that a byte order mark and UTF-16 are understood
        except ValueError as error:
            raise ValueError(f"{file} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise ValueError(f"{file} must hold a JSON object")
        return cls(values, str(file))

    def with_defaults(self, defaults: dict[str, Any]) -> "Config":
        """A default does not replace a null, which says that the model does without the feature."""
        return Config(defaults | self._given, self.origin)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def _get(self, key: str, default: Any, valid: bool, wanted: str) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise ValueError(f"{self.origin} lacks {key}")
            return default
        if not valid:
            raise ValueError(f"{key} in {self.origin} must be {wanted}, not {self.values[key]!r}")
        return self.values[key]

    def count(self, key: str, default: int = _REQUIRED) -> int:
        value: Any = self.values.get(key)
        valid = type(value) in (int, float) and 0 < value < math.inf and value == int(value)
        return int(self._get(key, default, valid, "a positive integer"))

    def integer(self, key: str, default: int = _REQUIRED, least: int = 0) -> int:
        value: Any = self.values.get(key)
        return int(self._get(key, default, type(value) is int and value >= least, f"an integer from {least}"))

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        value: Any = self.values.get(key)
        return float(self._get(key, default, type(value) in (int, float) and 0 < value < math.inf, "a positive number"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, isinstance(self.values.get(key), bool), "true or false"))

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return str(self._get(key, default, isinstance(self.values.get(key), str), "a string"))

    def choice(self, key: str, choices: Collection[str], default: str = _REQUIRED) -> str:
        value = self.values.get(key)
        return str(self._get(key, default, isinstance(value, str) and value in choices, f"one of {', '.join(choices)}"))

    def section(self, key: str) -> "Config":
        values = self._get(key, {}, isinstance(self.values.get(key), dict), "an object")
        return Config(values, f"{key} of {self.origin}")

    def items(self, key: str, kind: type) -> list[Any]:
        """A list, or a single value in its place."""
        value = self.values.get(key, [])
        listed = value if isinstance(value, list) else [value]
        self._get(key, [], all(type(entry) is kind for entry in listed), f"a list of {kind.__name__}")
        return listed
