"""A JSON file of settings, whose faults are reported by file and key."""

import json
import math
import reprlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from . import limits

_REQUIRED: Any = object()
_FLOAT32_RANGE = 1e-37, 1e37  # a setting and its reciprocal must both be float32


def _nests_too_deeply(values: dict[str, Any] | list[Any]) -> bool:
    level: list[Any] = [values]
    for _ in range(limits.JSON_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _parse(content: bytes, origin: str) -> Any:
    too_deep = ValueError(f"{origin} is nested more than {limits.JSON_DEPTH} levels deep")
    try:
        values = json.loads(content)
    except ValueError as error:
        raise ValueError(f"{origin} is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if isinstance(values, dict | list) and _nests_too_deeply(values):
        raise too_deep
    return values


def parse_object(content: bytes, origin: str) -> dict[str, Any]:
    """Returns the JSON object in `content`, which may have a byte order mark or be UTF-16."""
    if not isinstance(values := _parse(content, origin), dict):
        raise ValueError(f"{origin} must hold a JSON object")
    return values


def _contents(file: Path) -> bytes:
    if file.stat().st_size > limits.HEADER_BYTES:
        raise ValueError(f"{file} is larger than {limits.HEADER_BYTES} bytes")
    return file.read_bytes()


def read_list(file: Path) -> list["Config"]:
    """Returns the objects in a file that holds a JSON array of them. There are none if it is missing."""
    values = _parse(_contents(file), str(file)) if file.is_file() else []
    if not isinstance(values, list) or not all(isinstance(entry, dict) for entry in values):
        raise ValueError(f"{file} must hold a JSON array of objects")
    return [Config(entry, str(file)) for entry in values]


class Config:
    """Typed, checked access to the keys of a JSON object. A key that holds null counts as absent."""

    def __init__(self, values: dict[str, Any], origin: str) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.origin = origin
        self._given = values

    @classmethod
    def read(cls, file: Path, *, optional: bool = False) -> "Config":
        if not file.is_file():
            if optional:
                return cls({}, str(file))
            raise FileNotFoundError(f"{file} is missing")
        return cls(parse_object(_contents(file), str(file)), str(file))

    def with_defaults(self, defaults: dict[str, Any]) -> "Config":
        """Returns a copy with defaults. They leave a null alone, which says that the model lacks the feature."""
        return Config(defaults | self._given, self.origin)

    def with_counts(self, **sources: str) -> "Config":
        """Returns a copy in which each of these keys has the count that the file keeps under another."""
        return Config(self._given | {key: self.count(source) for key, source in sources.items()}, self.origin)

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def _get(self, key: str, default: Any, valid: bool, wanted: str) -> Any:
        if key not in self.values:
            if default is _REQUIRED:
                raise ValueError(f"{self.origin} lacks {key}")
            return default
        if not valid:
            raise ValueError(f"{key} in {self.origin} must be {wanted}, not {reprlib.repr(self.values[key])}")
        return self.values[key]

    def _whole(self, key: str, default: int, valid: bool, wanted: str) -> int:
        value = self._get(key, default, valid, wanted)
        limit = limits.limit_for(key)
        return int(self._get(key, default, value <= limit, f"at most {limit}"))

    def count(self, key: str, default: int = _REQUIRED) -> int:
        """Returns a positive integer, within the limit for a key of this name."""
        value: Any = self.values.get(key)
        valid = type(value) in (int, float) and 0 < value < math.inf and value == int(value)
        return self._whole(key, default, valid, "a positive integer")

    def integer(self, key: str, default: int = _REQUIRED, least: int = 0) -> int:
        value: Any = self.values.get(key)
        return self._whole(key, default, type(value) is int and value >= least, f"an integer from {least}")

    def check_counts(self) -> None:
        """Applies the limits on counts to a config that other code will read, in all its sections."""
        for key, value in self.values.items():
            if isinstance(value, dict):
                self.section(key).check_counts()
            elif type(value) in (int, float) and limits.limit_for(key) < limits.COUNT:
                self._whole(key, _REQUIRED, -math.inf < value, "a number")

    def positive(self, key: str, default: float = _REQUIRED) -> float:
        value: Any = self.values.get(key)
        least, most = _FLOAT32_RANGE
        valid = type(value) in (int, float) and least <= value <= most
        return float(self._get(key, default, valid, "a positive number within the range of float32"))

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, isinstance(self.values.get(key), bool), "true or false"))

    def text(self, key: str, default: str = _REQUIRED) -> str:
        return str(self._get(key, default, isinstance(self.values.get(key), str), "a string"))

    def choice(self, key: str, choices: Collection[str], default: str = _REQUIRED) -> str:
        value = self.values.get(key)
        return str(self._get(key, default, isinstance(value, str) and value in choices, f"one of {', '.join(choices)}"))

    def require(self, **settings: object) -> None:
        """Refuses any other value for these keys, where each other value stands for a variant that is not built."""
        for key, usual in settings.items():
            if self.values.get(key, usual) != usual:
                raise ValueError(f"{key} in {self.origin} is {reprlib.repr(self.values[key])}, which is not supported")

    def section(self, key: str) -> "Config":
        """Returns the nested object under `key`, which is empty if the key is absent."""
        values = self._get(key, {}, isinstance(self.values.get(key), dict), "an object")
        return Config(values, f"{key} of {self.origin}")

    def items(self, key: str, kind: type) -> list[Any]:
        """Returns a list of values of the type `kind`. A single value counts as a list of one."""
        value = self.values.get(key, [])
        listed = value if isinstance(value, list) else [value]
        self._get(key, [], all(type(entry) is kind for entry in listed), f"a list of {kind.__name__}")
        return listed

    def by_layer(self, key: str, kind: type) -> list[Any]:
        """Returns `items` for a list that has at most an entry for each layer."""
        listed = self.items(key, kind)
        self._get(key, [], len(listed) <= limits.LAYERS, f"a list of at most {limits.LAYERS} entries")
        return listed
