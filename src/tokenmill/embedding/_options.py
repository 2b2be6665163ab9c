"""The options that decide what a lookup gives, beside the rows."""

from dataclasses import dataclass

import numpy as np

from ..ops.internal import number
from ._checks import INT64, integer


@dataclass(frozen=True)
class Admission:
    """A key gets a row once it has occurred `count` times in training; repeats within a batch each count.

    Until then it reads as the row of `default_key`, or as `default_value`, and its gradients are dropped. Give one.
    """

    count: int
    default_key: int | None = None
    default_value: float | None = None

    def __post_init__(self) -> None:
        integer("count", self.count, range(2**62))
        if (self.default_key is None) == (self.default_value is None):
            raise ValueError("give exactly one of default_key and default_value")
        if self.default_key is None:
            number("default_value", self.default_value)
        else:
            integer("default_key", self.default_key, INT64)


@dataclass(frozen=True)
class LookupOptions:
    """The lookup options that checkpoints and exports carry. None means that an option was not given."""

    missing_value: float | None = None
    default_key: int | None = None
    padding_key: int | None = None
    completion_key: int | None = None

    def __post_init__(self) -> None:
        """Checks the fields, and makes them plain numbers that JSON can hold."""
        for name, value in vars(self).items():
            if value is not None:
                plain = number(name, value) if name == "missing_value" else integer(name, value, INT64)
                object.__setattr__(self, name, plain)

    @property
    def fillers(self) -> np.ndarray:
        return np.array([key for key in (self.padding_key, self.completion_key) if key is not None], np.int64)

    def completed_by(self, stored: "LookupOptions") -> "LookupOptions":
        """Returns these options, with the `stored` ones in place of those that were not given."""
        default = stored if self.missing_value is None and self.default_key is None else self
        return LookupOptions(
            missing_value=default.missing_value,
            default_key=default.default_key,
            padding_key=stored.padding_key if self.padding_key is None else self.padding_key,
            completion_key=stored.completion_key if self.completion_key is None else self.completion_key,
        )
